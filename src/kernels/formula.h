// Element-by-element float32 arithmetic in one pass over memory, as the op
//
//   fused(inputs, masks, mask_firsts, constants, terms, size, stride)
//
// Slots number the inputs, the packed masks, the constants and the terms, in that order. A term is
// four integers: its kind and three earlier slots. The last term is the result. Each term rounds
// once, as an ATen op does.
#pragma once

#include <cstdint>

namespace refleet::detail {

enum class Term : std::uint8_t {
  kCopy,
  kNegate,
  kRelu,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  /// The first, or 0 where the second is <= 0.
  kGate,
  /// The first times the second, plus the third.
  kMultiplyAdd,
};

inline constexpr int kIntegersPerTerm = 4;

}  // namespace refleet::detail
