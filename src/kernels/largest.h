#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace refleet::detail {

/// The int32 positions, ascending, of the `count` entries of largest magnitude in a flat,
/// contiguous, finite float32 tensor. Of equal entries the earlier ones win. The result is exact.
at::Tensor largest_positions(const at::Tensor& values, std::int64_t count);

}  // namespace refleet::detail
