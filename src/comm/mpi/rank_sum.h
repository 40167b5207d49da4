// The arithmetic of an all-reduce.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <span>

namespace refleet::detail {

/// Adds arrays of `bytes` bytes each, from first to last, into `sum`, which may be one of them.
/// Half-precision values are added in float32 and rounded once. Integers wrap.
void sum_in_order(c10::ScalarType dtype, std::span<const std::byte* const> terms, std::size_t bytes,
                  std::byte* sum);

}  // namespace refleet::detail
