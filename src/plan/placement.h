// Assigns offsets in one arena to blocks whose lifetimes are known.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/graph.h"

namespace refleet::detail::plan {

/// An allocation that is live from `start` until just before `end`.
struct Block {
  Bytes bytes = 0;
  std::int64_t start = 0;
  std::int64_t end = 0;
  bool operator==(const Block&) const = default;
};

struct Placement {
  /// Indexed by block.
  std::vector<Bytes> offsets;
  Bytes height = 0;
};

/// Blocks that live at the same time do not overlap. Offsets are sums of the blocks' sizes, and so
/// share their alignment. The time is quadratic.
Placement place(std::span<const Block> blocks);

}  // namespace refleet::detail::plan
