// Converts a LibTorch optimizer's state to and from a tree of plain values. We do not store its own
// archives, because they are TorchScript and so hold code.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

namespace refleet::detail {

/// As optimizer.load(), but also forgets the state of weights that the archive has none for.
void load_replacing_state(torch::optim::Optimizer& optimizer,
                          torch::serialize::InputArchive& archive);

/// Gives a tree's lists, which hold Any, the element type that archives and toIntVector() need.
c10::IValue with_item_types(const c10::IValue& value);

/// These two throw std::invalid_argument for an optimizer whose save() writes nothing.
c10::IValue save_to_tree(const torch::optim::Optimizer& optimizer);
void require_own_save(const torch::optim::Optimizer& optimizer);

void load_from_tree(torch::optim::Optimizer& optimizer, const c10::IValue& tree,
                    c10::Device device);

}  // namespace refleet::detail
