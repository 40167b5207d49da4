#pragma once

#include <ATen/core/Tensor.h>

#include "interop/autograd/saved_tensors.h"

namespace refleet::detail {

/// Moves a contiguous tensor of bytes out of its device's memory: to pinned host memory, or from
/// the CPU to a temporary file. The file has no name, so not even a kill can leave it behind.
Unpacker offload(const at::Tensor& bytes);

}  // namespace refleet::detail
