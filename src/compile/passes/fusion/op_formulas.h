// ATen's ops, written as formulas.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compile/passes/fusion/formula.h"

namespace refleet::detail {

/// Where kernels for one op differ between devices, dtypes and releases of torch.
struct Rounding {
  enum class Division : std::uint8_t { kTrue, kByFloatReciprocal, kByDoubleReciprocal };

  /// The default first.
  static const std::vector<Rounding>& all();

  /// A product and the sum that takes it round once.
  bool contracts = true;
  /// To the result's dtype, and not to float32.
  bool rounds_steps = false;
  bool rounds_numbers = false;
  /// By a plain number.
  Division division = Division::kTrue;
  /// Whether relu(-0) is 0.
  bool clears_sign_of_zero = false;
};

/// Nothing for an op that we cannot write. Outputs that it leaves out must have no reader.
std::optional<BoundExpr> write_formula(const Op& op, bool exact, const Rounding& rounding = {});

/// The op only moves, picks or converts elements, so that every Rounding gives ATen's bits.
bool has_one_rounding(const Op& op);

}  // namespace refleet::detail
