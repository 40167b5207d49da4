// The live bytes at each position of a Timeline, in a segment tree, so that adding a lifetime and
// finding the peak take logarithmic time.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "plan/graph.h"

namespace refleet::detail::plan {

/// An index into a Timeline.
using Position = std::int32_t;

class MemoryProfile {
 public:
  MemoryProfile() = default;

  explicit MemoryProfile(const std::vector<Bytes>& bytes_at)
      : leaves_(static_cast<Position>(std::bit_ceil(std::max<std::size_t>(bytes_at.size(), 2)))),
        first_interval_(std::min(leaves_, kIntervals)),
        cells_(2 * static_cast<std::size_t>(leaves_)) {
    for (Position position = 0; position < std::ssize(bytes_at); ++position) {
      cells_[leaves_ + position].highest = bytes_at[position];
    }
    for (Position cell = leaves_ - 1; cell > 0; --cell) {
      pull(cell);
    }
  }

  /// Adds `bytes` to every position from `first` to `last`, both included.
  void add(Position first, Position last, Bytes bytes) {
    Position left = first + leaves_;
    Position right = last + leaves_;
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

  /// Cuts the timeline into 64 equal intervals, and sums how far each one's peak exceeds `limit`.
  [[nodiscard]] double interval_overflow(Bytes limit) const { return overflow_below(1, limit); }

  /// The position of the peak of an interval that exceeds `limit`, chosen by the bits of `random`.
  /// If no interval does, the position of the overall peak.
  [[nodiscard]] Position pick_peak(Bytes limit, std::uint64_t random) const {
    Position cell = 1;
    while (cell < leaves_) {
      limit -= cells_[cell].added;
      const Position child = 2 * cell;
      const Bytes left = cells_[child].highest;
      const Bytes right = cells_[child + 1].highest;
      const bool either =
          left == right || (cell < first_interval_ && std::min(left, right) > limit);
      cell = child + static_cast<Position>(either ? (random & 1U) != 0 : right > left);
      random >>= 1U;
    }
    return cell - leaves_;
  }

 private:
  static constexpr Position kIntervals = 64;

  struct Cell {
    /// The highest leaf below this cell, including what was added at this cell and below.
    Bytes highest = 0;
    Bytes added = 0;
  };

  void raise(Position cell, Bytes bytes) {
    cells_[cell].highest += bytes;
    cells_[cell].added += bytes;
  }

  void pull(Position cell) {
    const Position child = 2 * cell;
    cells_[cell].highest =
        std::max(cells_[child].highest, cells_[child + 1].highest) + cells_[cell].added;
  }

  [[nodiscard]] double overflow_below(Position cell, Bytes limit) const {
    if (cells_[cell].highest <= limit) {
      return 0;
    }
    if (cell >= first_interval_) {
      return static_cast<double>(cells_[cell].highest - limit);
    }
    limit -= cells_[cell].added;
    return overflow_below(2 * cell, limit) + overflow_below((2 * cell) + 1, limit);
  }

  Position leaves_ = 0;
  Position first_interval_ = 0;
  std::vector<Cell> cells_;
};

}  // namespace refleet::detail::plan
