// Combines fused expressions. The hard part is that each has its own axes: if a reader loads x[j,
// i] and the producer computes x[a, b] = exp(y[a, b]), then a = j and b = i, and the reader must
// compute exp(y[j, i]). Views are only strides here, so that mapping is found from addresses.
#pragma once

#include <optional>
#include <span>

#include "compile/passes/fusion/bound_expr.h"

namespace refleet::detail {

/// The same expression with its axes reordered. `order` lists them from the outermost in.
BoundExpr permuted(const BoundExpr& bound, std::span<const int> order);

/// The same expression with adjacent axes joined where possible, and without unused nodes.
BoundExpr simplified(const BoundExpr& bound);

/// `reader`, computing the results of `producer` wherever it used to load them. Returns nothing if
/// their axes cannot be mapped, or if the kernel would be too large.
std::optional<BoundExpr> inlined(BoundExpr reader, const BoundExpr& producer);

/// Like inlined(), but the kernel also stores those results of `earlier` that are in `stored`.
std::optional<BoundExpr> merged(BoundExpr later, const BoundExpr& earlier,
                                std::span<const ValueId> stored);

}  // namespace refleet::detail
