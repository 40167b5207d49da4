#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/group.h>

#include <vector>

namespace refleet::detail {

/// Throws std::invalid_argument on every rank unless all of them pass the same tensors.
void require_same_on_all_ranks(const Group& group, const std::vector<at::Tensor>& inputs);

/// A copy of this rank's part of a run of bytes. All parts are equally long, so the last is padded.
at::Tensor own_slice(const Group& group, const at::Tensor& bytes);

}  // namespace refleet::detail
