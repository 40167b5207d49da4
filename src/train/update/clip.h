// The norm of all gradients together, and clipping by it, both as torch's clip_grad_norm_.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace refleet::detail {

/// A scalar tensor of at least float32. It is finite only if every gradient is.
at::Tensor total_norm(const std::vector<at::Tensor>& gradients);

void clip(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double max_norm);

}  // namespace refleet::detail
