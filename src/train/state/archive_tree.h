// A LibTorch optimizer's state as a plain tree. Its own archives are TorchScript, and hold code.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/optim/optimizer.h>

namespace refleet::detail {

/// LibTorch's load() keeps the state of weights that the archive has none for. This does not.
void load_afresh(torch::optim::Optimizer& optimizer, torch::serialize::InputArchive& archive);

/// A tree's lists hold Any. Archives, and IValue's toIntVector() and its like, want the items'
/// type.
c10::IValue with_item_types(const c10::IValue& value);

/// These two throw std::invalid_argument for an optimizer whose save() writes nothing.
c10::IValue save_to_tree(const torch::optim::Optimizer& optimizer);
void require_own_save(const torch::optim::Optimizer& optimizer);

void load_from_tree(torch::optim::Optimizer& optimizer, const c10::IValue& tree,
                    c10::Device device);

}  // namespace refleet::detail
