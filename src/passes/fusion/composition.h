// Puts formulas together, by writing one's axes in terms of another's.
#pragma once

#include <optional>
#include <span>

#include "passes/fusion/formula.h"

namespace refleet::detail {

/// `order` lists the axes from the outermost in.
Formula permuted(const Formula& formula, std::span<const int> order);

/// With as few axes as possible, and no node that no result needs.
Formula simplified(const Formula& formula);

/// `reader`, computing the results of `producer` wherever it loaded them. Nothing if the one's axes
/// do not fit the other's, or if the kernel would be too large.
std::optional<Formula> inlined(Formula reader, const Formula& producer);

/// As inlined(), and it also stores those results of `earlier` that are `kept`.
std::optional<Formula> merged(Formula later, const Formula& earlier, std::span<const ValueId> kept);

}  // namespace refleet::detail
