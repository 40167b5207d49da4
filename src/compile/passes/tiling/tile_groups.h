// Tiling runs a chain of ops on a few rows at a time, so that its large values never exist whole.
// In loss(x @ w), rows 0-511 of the logits are made, reduced and freed before rows 512-1023.
//
// A tile is such a range of rows. A tile group is a set of ops that are connected by large values
// and are cut at the same rows. This file finds the groups, and tile.cpp rewrites their ops.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ir/axes.h"
#include "ir/program.h"

namespace refleet::detail {

struct TiledOp {
  /// Ops of one group have equally many tiles, and tile k of each covers the same rows.
  int group = 0;
  Axes axes;
  std::vector<Box> tiles;
};

/// For each op its tiles, or nothing if it stays whole. A value is large above `large_bytes`.
std::vector<std::optional<TiledOp>> find_tiles(const Program& program, std::int64_t large_bytes);

/// A large value that cannot be tiled. The weights' gradients are not counted as such.
struct WholeValue {
  ValueId value = kNone;
  /// As in "aten::sort (model.py:12) cannot be tiled".
  std::string reason;
};

std::vector<WholeValue> find_whole_values(const Program& program, std::int64_t large_bytes);

}  // namespace refleet::detail
