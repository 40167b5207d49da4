// Finds the chains of ops that can run a few rows at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/axes.h"
#include "ir/program.h"

namespace refleet::detail {

struct TiledOp {
  /// Ops of one region have equally many tiles, and tile k of each covers the same rows.
  int region = 0;
  Axes axes;
  std::vector<Box> tiles;
};

/// By op. Regions are held together by values of more than `large_bytes`, which they cut.
std::vector<std::optional<TiledOp>> find_tiles(const Program& program, std::int64_t large_bytes);

}  // namespace refleet::detail
