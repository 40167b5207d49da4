// Lowers one ATen op to a fused expression: add(x, y, alpha=2) becomes fma(2, y, x). An op can
// often be written in several ways that round differently, and ATen's choice varies with the
// device, the dtype and torch's release. With `exact`, we try them all on a sample to find ATen's.
#pragma once

#include <cstdint>
#include <optional>

#include "compile/passes/fusion/bound_expr.h"

namespace refleet::detail {

/// The choices in lowering an op that affect the last bits of its result.
struct Rounding {
  enum class Division : std::uint8_t { kTrue, kByFloatReciprocal, kByDoubleReciprocal };

  /// A product and the sum that takes it round only once, as an FMA.
  bool contracts = true;
  /// Intermediate values, and scalar arguments, round to the result's dtype and not to float32.
  bool rounds_steps = false;
  bool rounds_numbers = false;
  /// How a tensor is divided by a scalar.
  Division division = Division::kTrue;
  /// Whether relu(-0) is 0.
  bool clears_sign_of_zero = false;
};

/// Returns nothing for an op that has no lowering. The expression may leave out some of the op's
/// results, and the caller must check that nothing uses those.
std::optional<BoundExpr> lower_op(const Op& op, bool exact, const Rounding& rounding = {});

/// Whether a lowered op only moves, picks or converts elements, so that any Rounding is exact.
bool has_one_rounding(const Op& op);

/// The Rounding with which lower_op() gives the bits of ATen's kernel on `device`, if there is one.
std::optional<Rounding> find_rounding(const Op& op, c10::Device device);

}  // namespace refleet::detail
