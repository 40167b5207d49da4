#include "compile/passes/tiling/tile_groups.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "compile/passes/tiling/connecting_ops.h"
#include "compile/passes/tiling/row_sets.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// How often the groups are found anew without the slices that did not fit their tiles.
constexpr int kMostGroupings = 4;

double largest_tile_bytes(const RowSet& set, const std::vector<RowRange>& ranges) {
  return static_cast<double>(set.largest_bytes) *
         std::ranges::max(ranges, {}, &RowRange::share).share();
}

/// A tile group is the row sets (row_sets.h) that slices connect. Those that are no slice of
/// another, such as the logits' and their gradient's, are cut alike, and the others follow.
class TileGroups {
 public:
  TileGroups(const Program& program, TileSizes sizes, const std::set<OpId>& unsliced)
      : program_(program),
        sizes_(sizes),
        sets_(program, sizes, unsliced),
        groups_(sets_.name_count()),
        tiled_(program.ops.size()) {
    for (const SliceUse& use : sets_.slice_uses()) {
      groups_.unite(sets_.set_of_value(use.value), sets_.set_of_op(use.op));
    }
    cut_full_sets();
    cut_slices();
    make_boxes();
  }

  std::vector<std::optional<TiledOp>> take_tiles() { return std::move(tiled_); }

  /// The uses of slices whose pieces would not each lie in one tile of the value.
  [[nodiscard]] const std::vector<SliceUse>& misfits() const { return misfits_; }

  [[nodiscard]] std::vector<WholeValue> whole_values() const {
    std::vector<WholeValue> found;
    for (const TensorRef& output : program_.outputs) {
      if (program_.counted_bytes(output.value) > sizes_.large_bytes) {
        found.push_back({.value = output.value, .reason = "the step returns it, or keeps it"});
      }
    }
    std::vector<std::pair<ValueId, OpId>> obstacles = sets_.obstacles();
    for (const SliceUse& use : misfits_) {
      obstacles.emplace_back(use.value, use.op);
    }
    const Uses uses(program_);
    for (const auto& [value, id] : obstacles) {
      if (std::ranges::all_of(uses.readers[value],
                              [&](OpId reader) { return program_.ops[reader].is_call(); })) {
        const char* fault = sets_.axes(id) && sets_.axes(id)->adds_up
                                ? " cannot be cut at the same rows as the ops beside it"
                                : " cannot be tiled";
        found.push_back({.value = value, .reason = program_.ops[id].label() + fault});
      }
    }
    return found;
  }

 private:
  void cut_full_sets() {
    // Tile only groups with a matrix product. Elementwise ops alone already share their buffers.
    std::map<int, RowSet> full_rows;
    for (OpId id = 0; id < std::ssize(program_.ops); ++id) {
      if (!sets_.outer(id).empty() && program_.ops[id].name().ends_with("mm")) {
        full_rows.try_emplace(groups_.leader(sets_.set_of_op(id)));
      }
    }
    // For each set on a slice, what its largest value would take if it had all rows.
    std::map<int, double> widened_bytes;
    for (const SliceUse& use : sets_.slice_uses()) {
      if (const int set = sets_.set_of_op(use.op); set != sets_.set_of_value(use.value)) {
        widened_bytes[set] =
            static_cast<double>(sets_.sets().at(set).largest_bytes) / use.slice.share();
      }
    }
    std::map<int, double> widest_bytes;
    for (const auto& [name, set] : sets_.sets()) {
      const int group = groups_.leader(name);
      if (widened_bytes.contains(name)) {
        widest_bytes[group] = std::max(widest_bytes[group], widened_bytes[name]);
      } else if (full_rows.contains(group)) {
        full_rows[group].absorb(set);
      }
    }
    for (const auto& [name, set] : sets_.sets()) {
      const int group = groups_.leader(name);
      if (!widened_bytes.contains(name) && full_rows.contains(group)) {
        RowSet rows = full_rows[group];
        rows.largest_bytes = std::clamp(static_cast<std::int64_t>(widest_bytes[group]),
                                        rows.largest_bytes, kLargestWidening * rows.largest_bytes);
        ranges_[name] = cut_rows(rows.levels(), rows.wanted_tiles(sizes_));
      }
    }
  }

  void cut_slices() {
    std::vector<SliceUse> waiting = sets_.slice_uses();
    const auto try_to_cut = [&](const SliceUse& use) {
      const auto whole = ranges_.find(sets_.set_of_value(use.value));
      if (whole != ranges_.end() && !cut_slice(use, whole->first, whole->second)) {
        misfits_.push_back(use);
      }
      return whole != ranges_.end();
    };
    while (std::erase_if(waiting, try_to_cut) > 0) {
    }
  }

  bool cut_slice(const SliceUse& use, int whole_set, const std::vector<RowRange>& whole_ranges) {
    std::vector<RowRange> ranges;
    for (const RowRange& range : whole_ranges) {
      const std::optional<RowRange> rows = use.slice.rows_in(range);
      if (!rows) {
        return false;
      }
      ranges.push_back(*rows);
    }
    const int name = sets_.set_of_op(use.op);
    const RowSet& set = sets_.sets().at(name);
    // A thin slice lies in few tiles, which are too few if its ops make large values of it.
    const double enough_bytes =
        std::max(largest_tile_bytes(sets_.sets().at(whole_set), whole_ranges),
                 static_cast<double>(set.largest_bytes) /
                     static_cast<double>(std::clamp<std::int64_t>(set.wanted_tiles(sizes_), 1,
                                                                  set.levels().back())));
    return whole_ranges.size() > 1 &&
           largest_tile_bytes(set, ranges) <= kLargestWidening * enough_bytes &&
           ranges_.try_emplace(name, ranges).first->second == ranges;
  }

  void make_boxes() {
    std::set<int> unfit_sets;
    for (OpId id = 0; id < std::ssize(tiled_); ++id) {
      const int set = sets_.set_of_op(id);
      const auto ranges = ranges_.find(set);
      if (ranges == ranges_.end() || ranges->second.size() == 1) {
        continue;
      }
      TiledOp tiled{.group = groups_.leader(set), .axes = sets_.axes(id).value()};
      bool fits = true;
      for (int index = 0; const RowRange& range : ranges->second) {
        if (!range.empty()) {
          const std::optional<Box> box = box_of(range, sets_.outer(id), tiled.axes);
          fits = fits && box;
          tiled.tiles[index] = box.value_or(Box());
        }
        ++index;
      }
      if (fits) {
        tiled_[id] = std::move(tiled);
      } else {
        unfit_sets.insert(set);
      }
    }
    std::ranges::copy_if(
        sets_.slice_uses(), std::back_inserter(misfits_),
        [&](const SliceUse& use) { return unfit_sets.contains(sets_.set_of_op(use.op)); });
  }

  const Program& program_;
  TileSizes sizes_;
  RowSets sets_;
  /// Of the sets' names.
  UnionFind groups_;
  /// For each set that is tiled, its rows in each tile of its group.
  std::map<int, std::vector<RowRange>> ranges_;
  std::vector<std::optional<TiledOp>> tiled_;
  std::vector<SliceUse> misfits_;
};

TileGroups find_groups(const Program& program, TileSizes sizes) {
  std::set<OpId> unsliced;
  for (int count = 1;; ++count) {
    TileGroups groups(program, sizes, unsliced);
    if (groups.misfits().empty() || count == kMostGroupings) {
      return groups;
    }
    for (const SliceUse& use : groups.misfits()) {
      unsliced.insert(use.op);
    }
  }
}

}  // namespace

std::vector<std::optional<TiledOp>> find_tiles(const Program& program, TileSizes sizes) {
  std::vector<std::optional<TiledOp>> tiled = find_groups(program, sizes).take_tiles();
  tile_connecting_ops(program, tiled);
  return tiled;
}

std::vector<WholeValue> find_whole_values(const Program& program, std::int64_t large_bytes) {
  return find_groups(program, {.large_bytes = large_bytes}).whole_values();
}

}  // namespace refleet::detail
