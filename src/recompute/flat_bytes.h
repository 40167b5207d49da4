// A tensor's elements as one run of bytes, and back with the same strides.
#pragma once

#include <ATen/core/Tensor.h>

#include "interop/tensor/storages.h"

namespace refleet::detail {

/// Leaves out the gaps of a slice and the repeats of a broadcast. It shares a dense tensor's
/// memory.
at::Tensor to_flat_bytes(const at::Tensor& tensor);

/// `bytes` may be longer than what to_flat_bytes() returned.
at::Tensor from_flat_bytes(const at::Tensor& bytes, TensorMeta meta);

}  // namespace refleet::detail
