// Stores a mask, whose elements are 0 or one other number, at one bit for each. The CPU ops are:
//
//   pack_mask(mask)                     the mask, packed
//   pack_positive(tensor)               a mask with 1 wherever the float32 tensor is not <= 0
//   draw_mask(numel, keep, divisor, generator)   what float32 dropout draws and scales, packed
//   unpack_mask(packed, first, numel)   that range of the mask
#pragma once

#include <cstdint>
#include <span>

#include "interop/tensor/storages.h"

namespace refleet::detail {

/// Packing a smaller value saves too little to pay for the extra ops.
inline constexpr std::int64_t kMinPackedBytes = 16 << 10;

/// Whether pack_mask can pack a mask that lies in a storage of this size, and that is worth it.
bool is_packable_mask(const TensorMeta& meta, c10::Device device, std::int64_t storage_bytes);

/// Whether draw_mask can use its fast path, which needs no temporary. That is so if ATen draws with
/// the generator's own Mersenne twister; with MKL it may seed another.
bool can_draw_in_bulk();

/// The size of a mask once it is packed. The packed tensor has the mask's dtype.
std::int64_t packed_mask_numel(std::int64_t numel, c10::ScalarType dtype);

/// Unpacks the elements of a float32 mask from `first` on.
void unpack_floats(std::span<const float> packed, std::int64_t first, std::span<float> elements);

}  // namespace refleet::detail
