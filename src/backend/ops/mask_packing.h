// Masks, whose elements are zero or one other number, at one bit for each element. The ops are:
//
//   pack_mask(mask)                     the mask, packed
//   pack_positive(tensor)               a mask with 1 wherever the float32 tensor is not <= 0
//   draw_mask(numel, keep, divisor, generator)   what float32 dropout draws and scales, packed
//   unpack_mask(packed, first, numel)   that stretch of the mask
#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>
#include <span>

namespace refleet::detail {

/// A packed mask has the mask's dtype.
std::int64_t packed_mask_numel(std::int64_t numel, c10::ScalarType dtype);

/// The elements of a float32 mask from `first` on.
void unpack_floats(std::span<const float> packed, std::int64_t first, std::span<float> elements);

}  // namespace refleet::detail
