#pragma once

#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// From all tiles of each op in turn, to all ops of each tile in turn, as far as dependencies
/// allow.
void order_by_tile(Program& program);

/// The ops in order, where each tile first makes again what it needs from an earlier loop over the
/// same tiles. No wide value then outlives its loop.
std::vector<OpId> repeat_tiles(const Program& program);

}  // namespace refleet::detail
