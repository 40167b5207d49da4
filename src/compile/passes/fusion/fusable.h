// Which ops a device's kernels can take in.
#pragma once

#include <optional>
#include <set>

#include "compile/passes/fusion/formula.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {

struct Fusable {
  /// Nothing if the op must stay as it is. With `exact`, the formula gives the op's bits.
  [[nodiscard]] std::optional<BoundExpr> formula_of(const Program& program, const Uses& uses,
                                                    const Op& op) const;

  bool exact = true;
  FusionNotes& notes;
  /// The ops that make these stay.
  std::set<ValueId> excluded;
};

}  // namespace refleet::detail
