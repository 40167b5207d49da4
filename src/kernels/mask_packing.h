// Keeps a CPU tensor whose elements are zero or one other value in a bit per element, without loss.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>

namespace refleet::detail {

/// `refleet::pack_mask(Tensor mask) -> Tensor`, for a dense mask of a floating type.
c10::OperatorHandle pack_mask_op();
/// `refleet::unpack_mask(Tensor packed, int numel) -> Tensor`: the mask's memory, as one dimension.
c10::OperatorHandle unpack_mask_op();

/// The length of the packed tensor, which has the mask's dtype.
std::int64_t packed_mask_numel(std::int64_t numel, c10::ScalarType dtype);

}  // namespace refleet::detail
