// Live bytes at each slot of a sparse schedule: a segment tree with range add and maximum.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "plan/graph.h"

namespace refleet::detail::plan {

using Slot = std::int32_t;

class MemoryProfile {
 public:
  MemoryProfile() = default;

  explicit MemoryProfile(const std::vector<Bytes>& bytes_at_slot)
      : leaves_(static_cast<Slot>(std::bit_ceil(std::max<std::size_t>(bytes_at_slot.size(), 2)))),
        first_region_(std::min(leaves_, kRegions)),
        cells_(2 * static_cast<std::size_t>(leaves_)) {
    for (Slot slot = 0; slot < std::ssize(bytes_at_slot); ++slot) {
      cells_[leaves_ + slot].highest = bytes_at_slot[slot];
    }
    for (Slot cell = leaves_ - 1; cell > 0; --cell) {
      pull(cell);
    }
  }

  /// Adds to the slots from `first` to `last`, both included.
  void add(Slot first, Slot last, Bytes bytes) {
    Slot left = first + leaves_;
    Slot right = last + leaves_;
    raise(left, bytes);
    if (left != right) {
      raise(right, bytes);
      while (left / 2 != right / 2) {
        raise(left ^ 1, left % 2 == 0 ? bytes : 0);
        raise(right ^ 1, right % 2 == 1 ? bytes : 0);
        left /= 2;
        right /= 2;
        pull(left);
        pull(right);
      }
    }
    for (left /= 2; left > 0; left /= 2) {
      pull(left);
    }
  }

  [[nodiscard]] Bytes peak() const { return cells_[1].highest; }

  /// The sum, over equal regions of the schedule, of how far each region's peak passes `limit`.
  [[nodiscard]] double regional_overflow(Bytes limit) const { return overflow_below(1, limit); }

  /// The highest slot of a region that passes `limit`, picked by the bits of `random`; with no such
  /// region, the highest slot of all.
  [[nodiscard]] Slot hot_slot(Bytes limit, std::uint64_t random) const {
    Slot cell = 1;
    while (cell < leaves_) {
      limit -= cells_[cell].added;
      const Slot child = 2 * cell;
      const Bytes left = cells_[child].highest;
      const Bytes right = cells_[child + 1].highest;
      const bool either = left == right || (cell < first_region_ && std::min(left, right) > limit);
      cell = child + static_cast<Slot>(either ? (random & 1U) != 0 : right > left);
      random >>= 1U;
    }
    return cell - leaves_;
  }

 private:
  static constexpr Slot kRegions = 64;

  struct Cell {
    /// The highest leaf below, counting what was added here and below.
    Bytes highest = 0;
    Bytes added = 0;
  };

  void raise(Slot cell, Bytes bytes) {
    cells_[cell].highest += bytes;
    cells_[cell].added += bytes;
  }

  void pull(Slot cell) {
    const Slot child = 2 * cell;
    cells_[cell].highest =
        std::max(cells_[child].highest, cells_[child + 1].highest) + cells_[cell].added;
  }

  [[nodiscard]] double overflow_below(Slot cell, Bytes limit) const {
    if (cells_[cell].highest <= limit) {
      return 0;
    }
    if (cell >= first_region_) {
      return static_cast<double>(cells_[cell].highest - limit);
    }
    limit -= cells_[cell].added;
    return overflow_below(2 * cell, limit) + overflow_below((2 * cell) + 1, limit);
  }

  Slot leaves_ = 0;
  Slot first_region_ = 0;
  std::vector<Cell> cells_;
};

}  // namespace refleet::detail::plan
