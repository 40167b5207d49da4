// Top-k selection by magnitude, with which DGC picks the gradient entries to send.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace refleet::detail {

/// The int32 positions, ascending, of the `count` entries of largest magnitude in a flat,
/// contiguous, finite float32 tensor. Of equal entries the earlier ones win. The result is exact.
at::Tensor largest_positions(const at::Tensor& values, std::int64_t count);

/// The same in ATen's ops, with no wait for the device. It serves every device but the CPU.
at::Tensor largest_positions_by_ops(const at::Tensor& values, std::int64_t count);

}  // namespace refleet::detail
