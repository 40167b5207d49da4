#include "compile/passes/tiling/tile_groups.h"

#include <ATen/ceil_div.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kMaxTiles = 64;
/// Matrix kernels work on panels of up to this many rows.
constexpr std::int64_t kRowMultiple = 16;

/// The number of rows if the first one, two, ... axes count as rows: [2, 3, 5] gives {2, 6, 30}.
using RowCounts = std::vector<std::int64_t>;

/// The op's axes in the order of the value's storage, outermost first, for as long as a range along
/// them is contiguous in that storage.
AxisMap outer_axes(const TensorMeta& meta, const AxisMap& map, std::int64_t bytes) {
  std::vector<int> dimensions(map.size());
  std::iota(dimensions.begin(), dimensions.end(), 0);
  std::ranges::stable_sort(dimensions, std::greater(), [&](int at) { return meta.strides[at]; });
  AxisMap axes;
  std::int64_t span = bytes / static_cast<std::int64_t>(c10::elementSize(meta.dtype));
  for (const int at : dimensions) {
    if (meta.sizes[at] == 1) {
      continue;
    }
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

struct TileGroup {
  /// The row counts, from 1 up, at which a range of rows is a box for every op of the group.
  [[nodiscard]] RowCounts levels() const {
    std::set<std::int64_t> counts;
    for (const RowCounts& view : views) {
      counts.insert(view.begin(), view.end());
    }
    RowCounts found{1};
    for (const std::int64_t count : counts) {
      const auto splits_there = [&](const RowCounts& view) {
        const auto deeper = std::ranges::lower_bound(view, count);
        return deeper != view.end() && *deeper % count == 0;
      };
      if (count % found.back() != 0 || !std::ranges::all_of(views, splits_there)) {
        break;
      }
      found.push_back(count);
    }
    return found;
  }

  /// Ops may see the same rows in different shapes, such as [b, t] and [b * t].
  std::set<RowCounts> views;
  std::int64_t largest_bytes = 0;
};

/// Rows `first` up to `end`, out of `rows` in all.
struct RowRange {
  std::int64_t first;
  std::int64_t end;
  std::int64_t rows;
};

/// Cuts about `wanted` tiles, at the first level that has that many rows.
std::vector<RowRange> cut_rows(const RowCounts& levels, std::int64_t wanted) {
  const auto level = std::min(std::ranges::lower_bound(levels, wanted), levels.end() - 1);
  const std::int64_t outer = *(level - 1);
  const std::int64_t inner = *level / outer;
  std::int64_t length = at::ceil_div(inner, at::ceil_div(wanted, outer));
  length = length > 2 * kRowMultiple ? at::round_up(length, kRowMultiple) : length;
  std::vector<RowRange> ranges;
  for (std::int64_t start = 0; start < *level; start += inner) {
    for (std::int64_t first = 0; first < inner; first += length) {
      ranges.push_back(
          {.first = start + first, .end = start + std::min(first + length, inner), .rows = *level});
    }
  }
  return ranges;
}

Box box_of(const RowRange& range, const AxisMap& outer, const Axes& axes) {
  const RowCounts counts = row_counts(outer, axes);
  const auto depth = std::ranges::lower_bound(counts, range.rows) - counts.begin();
  const std::int64_t scale = counts[depth] / range.rows;
  Box box{.starts = c10::DimVector(axes.sizes.size()), .sizes = axes.sizes};
  std::int64_t place = range.first * scale;
  for (auto index = depth; index >= 0; --index) {
    const int axis = outer[index];
    box.starts[axis] = place % axes.sizes[axis];
    box.sizes[axis] = index == depth ? (range.end - range.first) * scale : 1;
    place /= axes.sizes[axis];
  }
  return box;
}

/// Grows groups with a union-find. Each large value, from the largest down, joins its producer and
/// its readers, unless they disagree about its rows with the groups so far.
class TileGroupFinder {
 public:
  TileGroupFinder(const Program& program, std::int64_t large_bytes)
      : program_(program),
        large_bytes_(large_bytes),
        uses_(program),
        outer_(program.ops.size()),
        leaders_(program.ops.size()) {
    std::iota(leaders_.begin(), leaders_.end(), 0);
    std::vector<ValueId> large;
    for (const Op& op : program.ops) {
      const bool writes_part =
          !op.writes.empty() && !is_whole_intermediate(program, op.operands[0].ref);
      axes_.push_back(is_pure(op) && !writes_part ? axes_of(op) : std::nullopt);
      std::ranges::copy_if(op.made, std::back_inserter(large), [&](ValueId id) {
        const Value& value = program.values[id];
        return value.bytes > large_bytes && value.device == program.device && !uses_.lasts[id];
      });
    }
    std::ranges::stable_sort(large, std::greater(),
                             [&](ValueId id) { return program.values[id].bytes; });
    for (const ValueId value : large) {
      try_join(value);
    }
  }

  std::vector<std::optional<TiledOp>> tiles() {
    // Tile only groups with a matrix product. Elementwise ops alone already share their buffers.
    std::map<OpId, std::vector<RowRange>> ranges;
    for (OpId id = 0; id < std::ssize(axes_); ++id) {
      if (!outer_[id].empty() && program_.ops[id].name().ends_with("mm")) {
        const TileGroup& group = groups_[leader(id)];
        ranges.try_emplace(leader(id), cut_rows(group.levels(), wanted_tiles(group)));
      }
    }
    std::vector<std::optional<TiledOp>> found(axes_.size());
    for (OpId id = 0; id < std::ssize(axes_); ++id) {
      if (const auto group = ranges.find(leader(id)); group != ranges.end()) {
        found[id] = {.group = group->first, .axes = *axes_[id]};
        for (const RowRange& range : group->second) {
          found[id]->tiles.push_back(box_of(range, outer_[id], *axes_[id]));
        }
      }
    }
    return found;
  }

  [[nodiscard]] std::vector<WholeValue> whole_values() const {
    std::vector<WholeValue> found;
    for (const TensorRef& output : program_.outputs) {
      if (program_.counted_bytes(output.value) > large_bytes_) {
        found.push_back({.value = output.value, .reason = "the step returns it"});
      }
    }
    for (const auto& [value, id] : obstacles_) {
      if (std::ranges::all_of(uses_.readers[value],
                              [&](OpId reader) { return program_.ops[reader].is_call(); })) {
        const char* fault = axes_[id] && axes_[id]->adds_up
                                ? " cannot be cut at the same rows as the ops beside it"
                                : " cannot be tiled";
        found.push_back({.value = value, .reason = program_.ops[id].label() + fault});
      }
    }
    return found;
  }

 private:
  OpId leader(OpId id) {
    while (leaders_[id] != id) {
      id = leaders_[id] = leaders_[leaders_[id]];
    }
    return id;
  }

  /// Every tile reads the weights again, so the count grows more slowly than the largest value
  /// does. A value kMaxTiles times over the threshold gets kMaxTiles.
  [[nodiscard]] std::int64_t wanted_tiles(const TileGroup& group) const {
    const double ratio =
        static_cast<double>(group.largest_bytes) / static_cast<double>(large_bytes_);
    return ratio >= kMaxTiles
               ? kMaxTiles
               : static_cast<std::int64_t>(std::ceil(std::min(ratio, 2 * std::sqrt(ratio))));
  }

  /// The op's outer axes that agree with all its views of the value, and with its earlier values.
  [[nodiscard]] AxisMap agreed_axes(OpId id, ValueId value) const {
    const Op& op = program_.ops[id];
    std::optional<AxisMap> agreed = outer_[id].empty() ? std::nullopt : std::optional(outer_[id]);
    const auto intersect = [&](const TensorRef& ref, const AxisMap& map) {
      if (ref.value == value) {
        const AxisMap own = outer_axes(ref.meta, map, program_.values[value].bytes);
        agreed = agreed.value_or(own);
        agreed->erase(std::ranges::mismatch(*agreed, own).in1, agreed->end());
      }
    };
    for (std::size_t index = 0; index < op.operands.size(); ++index) {
      intersect(op.operands[index].ref, axes_[id]->operands[index]);
    }
    for (std::size_t index = 0; index < op.results.size(); ++index) {
      intersect(op.results[index], axes_[id]->results[index]);
    }
    return agreed.value_or(AxisMap());
  }

  void try_join(ValueId value) {
    std::vector<OpId> ops = uses_.readers[value];
    ops.push_back(program_.values[value].producer);
    TileGroup merged{.largest_bytes = program_.values[value].bytes};
    std::int64_t needed_rows = 2;
    std::vector<AxisMap> agreed;
    for (const OpId id : ops) {
      if (!axes_[id] || !axes_[id]->adds_up ||
          agreed.emplace_back(agreed_axes(id, value)).empty()) {
        obstacles_.emplace_back(value, id);
        return;
      }
      merged.views.insert(row_counts(agreed.back(), *axes_[id]));
      if (const auto group = groups_.find(leader(id)); group != groups_.end()) {
        const TileGroup& part = group->second;
        merged.views.insert(part.views.begin(), part.views.end());
        merged.largest_bytes = std::max(merged.largest_bytes, part.largest_bytes);
        needed_rows = std::max(needed_rows, std::min(part.levels().back(), wanted_tiles(part)));
      }
    }
    if (merged.levels().back() < needed_rows) {
      obstacles_.emplace_back(value, ops[0]);
      return;
    }
    for (std::size_t index = 0; index < ops.size(); ++index) {
      outer_[ops[index]] = agreed[index];
      groups_.erase(leader(ops[index]));
      leaders_[leader(ops[index])] = leader(ops[0]);
    }
    groups_[leader(ops[0])] = std::move(merged);
  }

  const Program& program_;
  std::int64_t large_bytes_;
  Uses uses_;
  /// These three have an entry for each op. One in no group has no outer axes, and leads itself.
  std::vector<std::optional<Axes>> axes_;
  std::vector<AxisMap> outer_;
  std::vector<OpId> leaders_;
  /// Each group under its leader, which is its root in the union-find.
  std::map<OpId, TileGroup> groups_;
  /// The values that could not be joined, each with the op that prevented it.
  std::vector<std::pair<ValueId, OpId>> obstacles_;
};

}  // namespace

std::vector<std::optional<TiledOp>> find_tiles(const Program& program, std::int64_t large_bytes) {
  return TileGroupFinder(program, large_bytes).tiles();
}

std::vector<WholeValue> find_whole_values(const Program& program, std::int64_t large_bytes) {
  return TileGroupFinder(program, large_bytes).whole_values();
}

}  // namespace refleet::detail
