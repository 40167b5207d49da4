// Tiling runs a chain of ops on a few rows at a time, so that its large values never exist whole.
// In loss(x @ w), rows 0-511 of the logits are made, reduced and freed before rows 512-1023.
//
// A tile is such a range of rows. A tile group is a set of ops that are connected by large values
// and are cut at the same rows. An op that sees only a slice of a value's rows gets the part of the
// slice that lies in each tile. This file finds the groups, and tile.cpp rewrites their ops.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compile/passes/tiling/rows.h"
#include "ir/pieces.h"
#include "ir/program.h"

namespace refleet::detail {

struct TiledOp {
  int group = 0;
  Axes axes;
  /// By the index of the tile, which covers the same rows in all ops of the group. An op on a slice
  /// has no piece in some tiles.
  std::map<int, Box> tiles;
};

/// For each op its tiles, or nothing if it stays whole.
std::vector<std::optional<TiledOp>> find_tiles(const Program& program, TileSizes sizes);

/// A large value that cannot be tiled. The weights' gradients are not counted as such.
struct WholeValue {
  ValueId value = kNone;
  /// As in "aten::sort (model.py:12) cannot be tiled".
  std::string reason;
};

std::vector<WholeValue> find_whole_values(const Program& program, std::int64_t large_bytes);

}  // namespace refleet::detail
