// A loss such as `logits.logsumexp(-1).square().mean()` has small ops between its large ones of
// forward and backward. Left whole, they would wait for every tile's forward, and backward would
// have to compute the logits again. Cut at the same rows, they let each tile run to its end.
#pragma once

#include <optional>
#include <vector>

#include "compile/passes/tiling/tile_groups.h"
#include "ir/program.h"

namespace refleet::detail {

/// Adds to each group the ops that lead from one of its ops to another, if all of them can be cut.
void tile_connecting_ops(const Program& program, std::vector<std::optional<TiledOp>>& tiled);

}  // namespace refleet::detail
