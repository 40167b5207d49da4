#include "compile/passes/tiling/rows.h"

#include <ATen/ceil_div.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>

namespace refleet::detail {
namespace {

/// Matrix kernels work on panels of up to this many rows.
constexpr std::int64_t kRowMultiple = 16;

}  // namespace

RowRange RowRange::of(std::int64_t first, std::int64_t end, std::int64_t rows) {
  const std::int64_t factor = std::gcd(std::gcd(first, end), rows);
  return first == end
             ? RowRange()
             : RowRange{.first = first / factor, .end = end / factor, .rows = rows / factor};
}

AxisMap outer_axes(const TensorMeta& meta, const AxisMap& map, std::int64_t numel) {
  AxisMap axes;
  std::int64_t span = numel;
  for (const int at : storage_order(meta)) {
    if (map[at] == kNone || meta.sizes[at] * meta.strides[at] != span) {
      break;
    }
    axes.push_back(map[at]);
    span = meta.strides[at];
  }
  return axes;
}

RowCounts row_counts(const AxisMap& outer, const Axes& axes) {
  RowCounts counts;
  for (const int axis : outer) {
    counts.push_back((counts.empty() ? 1 : counts.back()) * axes.sizes[axis]);
  }
  return counts;
}

RowCounts common_levels(const std::set<RowCounts>& shapes) {
  std::set<std::int64_t> counts;
  for (const RowCounts& shape : shapes) {
    counts.insert(shape.begin(), shape.end());
  }
  RowCounts found{1};
  for (const std::int64_t count : counts) {
    const auto splits_there = [&](const RowCounts& shape) {
      const auto deeper = std::ranges::lower_bound(shape, count);
      return deeper != shape.end() && *deeper % count == 0;
    };
    if (count % found.back() != 0 || !std::ranges::all_of(shapes, splits_there)) {
      break;
    }
    found.push_back(count);
  }
  return found;
}

std::vector<RowRange> cut_rows(const RowCounts& levels, std::int64_t wanted) {
  const auto level = std::min(std::ranges::lower_bound(levels, wanted), levels.end() - 1);
  const std::int64_t outer = level == levels.begin() ? 1 : *(level - 1);
  const std::int64_t inner = *level / outer;
  std::int64_t length = at::ceil_div(inner, at::ceil_div(wanted, outer));
  length = length > 2 * kRowMultiple ? at::round_up(length, kRowMultiple) : length;
  std::vector<RowRange> ranges;
  for (std::int64_t start = 0; start < *level; start += inner) {
    for (std::int64_t first = 0; first < inner; first += length) {
      ranges.push_back(
          RowRange::of(start + first, start + std::min(first + length, inner), *level));
    }
  }
  return ranges;
}

std::optional<Box> box_of(const RowRange& range, const AxisMap& outer, const Axes& axes) {
  Box box{.starts = c10::DimVector(axes.sizes.size()), .sizes = axes.sizes};
  if (range.rows == 1) {
    return box;
  }
  const RowCounts counts = row_counts(outer, axes);
  const auto level =
      std::ranges::find_if(counts, [&](std::int64_t count) { return count % range.rows == 0; });
  if (level == counts.end()) {
    return std::nullopt;
  }
  const auto depth = level - counts.begin();
  const std::int64_t scale = *level / range.rows;
  std::int64_t place = range.first * scale;
  for (auto index = depth; index >= 0; --index) {
    const int axis = outer[index];
    box.starts[axis] = place % axes.sizes[axis];
    box.sizes[axis] = index == depth ? (range.end - range.first) * scale : 1;
    if (box.starts[axis] + box.sizes[axis] > axes.sizes[axis]) {
      return std::nullopt;
    }
    place /= axes.sizes[axis];
  }
  return box;
}

RowSlice::RowSlice(const TensorMeta& meta, const AxisMap& map, std::int64_t numel,
                   std::size_t most_axes)
    : offset_(meta.offset), numel_(numel), row_length_(numel) {
  // From the first element of one of the op's rows to just past its last.
  std::int64_t extent = 1;
  const AxisMap order = storage_order(meta);
  for (const int at : order) {
    extent += (meta.sizes[at] - 1) * meta.strides[at];
  }
  const auto holds_row = [&](std::int64_t length, std::int64_t row_extent) {
    return row_length_ % length == 0 && (offset_ % length) + row_extent <= length;
  };
  for (const int at : order) {
    const std::int64_t stride = meta.strides[at];
    const std::int64_t inner = extent - ((meta.sizes[at] - 1) * stride);
    if (axes_.size() == most_axes || map[at] == kNone || stride <= 1 || !holds_row(stride, inner)) {
      break;
    }
    axes_.push_back(map[at]);
    sizes_.push_back(meta.sizes[at]);
    strides_.push_back(stride);
    row_length_ = stride;
    extent = inner;
  }
  // In x[:, -1], the value can be cut at all the rows between those of the op.
  if (holds_row(extent, extent)) {
    row_length_ = extent;
  }
}

RowCounts RowSlice::levels() const {
  RowCounts counts;
  for (const std::int64_t stride : strides_) {
    if (stride != row_length_) {
      counts.push_back(numel_ / stride);
    }
  }
  counts.push_back(numel_ / row_length_);
  return counts;
}

double RowSlice::share() const {
  return static_cast<double>(c10::multiply_integers(sizes_) * row_length_) /
         static_cast<double>(numel_);
}

std::int64_t RowSlice::rows_before(std::int64_t position) const {
  std::int64_t rest = position - offset_;
  std::int64_t inner = c10::multiply_integers(sizes_);
  std::int64_t count = 0;
  for (std::size_t at = 0; at < sizes_.size() && rest > 0; ++at) {
    const std::int64_t index = rest / strides_[at];
    if (index >= sizes_[at]) {
      return count + inner;
    }
    inner /= sizes_[at];
    count += index * inner;
    rest %= strides_[at];
  }
  return count + (rest > 0 ? 1 : 0);
}

std::optional<RowRange> RowSlice::rows_in(const RowRange& range) const {
  if ((numel_ / row_length_) % range.rows != 0) {
    return std::nullopt;
  }
  const std::int64_t length = numel_ / range.rows;
  return RowRange::of(rows_before(range.first * length), rows_before(range.end * length),
                      c10::multiply_integers(sizes_));
}

}  // namespace refleet::detail
