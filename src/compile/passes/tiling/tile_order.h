// Orders a tiled program. Tiling saves memory only if one tile is finished before the next begins.
#pragma once

#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// Reorders the pieces of ops a and b from a0 a1 b0 b1 to a0 b0 a1 b1, where dependencies allow.
void order_by_tile(Program& program);

/// An order with repeats, in which each tile recomputes what it needs from an earlier loop over the
/// same tiles. No large value then outlives its loop.
std::vector<OpId> repeat_tiles(const Program& program);

}  // namespace refleet::detail
