// The arithmetic of rows. A value's rows are its outermost dimensions in storage order, and ops may
// see the same rows in different shapes, such as [b, t] and [b * t].
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <vector>

#include "ir/pieces.h"

namespace refleet::detail {

inline constexpr std::int64_t kMaxTiles = 64;

struct TileSizes {
  /// Values of more than this are tiled.
  std::int64_t large_bytes = 0;
  /// What a tile of a chain's largest value should take. With 0 it follows from `large_bytes`.
  std::int64_t tile_bytes = 0;
};

/// The number of rows if the first one, two, ... axes count as rows: [2, 3, 5] gives {2, 6, 30}.
using RowCounts = std::vector<std::int64_t>;

/// Rows `first` up to `end`, out of `rows` in all. The three have no common factor, so that ranges
/// which cover the same elements are equal.
struct RowRange {
  static RowRange of(std::int64_t first, std::int64_t end, std::int64_t rows);

  [[nodiscard]] bool empty() const { return first == end; }
  [[nodiscard]] double share() const {
    return static_cast<double>(end - first) / static_cast<double>(rows);
  }
  bool operator==(const RowRange&) const = default;

  std::int64_t first = 0;
  std::int64_t end = 0;
  std::int64_t rows = 1;
};

/// The op's axes in the order of the value's storage, outermost first, for as long as they take in
/// all the value's rows. The value has `numel` elements.
AxisMap outer_axes(const TensorMeta& meta, const AxisMap& map, std::int64_t numel);

RowCounts row_counts(const AxisMap& outer, const Axes& axes);

/// The row counts, from 1 up, at which a range of rows is a box in each of these shapes.
RowCounts common_levels(const std::set<RowCounts>& shapes);

/// Cuts about `wanted` tiles, at the first level that has that many rows.
std::vector<RowRange> cut_rows(const RowCounts& levels, std::int64_t wanted);

/// The piece of an op for a range that is not empty, unless the range is no box of its outer axes.
std::optional<Box> box_of(const RowRange& range, const AxisMap& outer, const Axes& axes);

/// How an op that sees only some of a value's rows, as through `x[:, 1:]` or `x[2]`, lies in them.
class RowSlice {
 public:
  /// Takes as many of the op's axes for rows as it can, but at most `most_axes`.
  RowSlice(const TensorMeta& meta, const AxisMap& map, std::int64_t numel, std::size_t most_axes);

  /// The op's axes that count as rows, outermost first. With none, the op has a single row.
  [[nodiscard]] const AxisMap& axes() const { return axes_; }
  /// The value's row counts at which it can be cut for this op.
  [[nodiscard]] RowCounts levels() const;
  /// The part of the value's finest rows that the op sees.
  [[nodiscard]] double share() const;
  /// The op's rows that lie in a range of the value's. Nothing if the range splits one of them.
  [[nodiscard]] std::optional<RowRange> rows_in(const RowRange& range) const;

 private:
  [[nodiscard]] std::int64_t rows_before(std::int64_t position) const;

  AxisMap axes_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  std::int64_t offset_;
  std::int64_t numel_;
  /// None of the op's rows crosses a multiple of this many elements.
  std::int64_t row_length_;
};

}  // namespace refleet::detail
