// Puts formulas together, by writing one's axes in terms of another's.
#pragma once

#include <optional>
#include <span>

#include "compile/passes/fusion/formula.h"

namespace refleet::detail {

/// `order` lists the axes from the outermost in.
BoundExpr permuted(const BoundExpr& formula, std::span<const int> order);

/// With as few axes as possible, and no node that no result needs.
BoundExpr simplified(const BoundExpr& formula);

/// `reader`, computing the results of `producer` wherever it loaded them. Nothing if the one's axes
/// do not fit the other's, or if the kernel would be too large.
std::optional<BoundExpr> inlined(BoundExpr reader, const BoundExpr& producer);

/// As inlined(), and it also stores those results of `earlier` that are `kept`.
std::optional<BoundExpr> merged(BoundExpr later, const BoundExpr& earlier,
                                std::span<const ValueId> kept);

}  // namespace refleet::detail
