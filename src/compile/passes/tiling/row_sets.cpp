#include "compile/passes/tiling/row_sets.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// The pieces of a write run one after another, so they must not read what it overwrites. A tensor
/// from before the step has no tiles to write to.
bool can_write_by_tile(const Program& program, const Op& op) {
  const TensorRef& written = op.operands[0].ref;
  return producer_of(program, written.value) != nullptr &&
         program.values[written.value].bytes == program.values[op.made[0]].bytes &&
         std::ranges::all_of(op.operands, [&](const Operand& operand) {
           return operand.ref.value != written.value || operand.ref == written;
         });
}

std::size_t common_length(const AxisMap& left, const AxisMap& right) {
  return std::ranges::mismatch(left, right).in1 - left.begin();
}

std::int64_t finest(const RowCounts& counts) {
  return counts.empty() ? 1 : counts.back();
}

}  // namespace

bool writes_part(const Program& program, const Op& op) {
  return !op.writes.empty() && !is_whole_intermediate(program, op.operands[0].ref);
}

UnionFind::UnionFind(std::size_t count) : leaders_(count) {
  std::iota(leaders_.begin(), leaders_.end(), 0);
}

int UnionFind::leader(int member) {
  while (leaders_[member] != member) {
    member = leaders_[member] = leaders_[leaders_[member]];
  }
  return member;
}

/// Every tile reads the weights again, so the count grows more slowly than the largest value does.
/// A value kMaxTiles times over the threshold gets kMaxTiles.
std::int64_t RowSet::wanted_tiles(TileSizes sizes) const {
  if (sizes.tile_bytes > 0) {
    return std::clamp<std::int64_t>(1 + ((largest_bytes - 1) / sizes.tile_bytes), 1, kMaxTiles);
  }
  const double ratio = static_cast<double>(largest_bytes) / static_cast<double>(sizes.large_bytes);
  return ratio >= kMaxTiles
             ? kMaxTiles
             : static_cast<std::int64_t>(std::ceil(std::min(ratio, 2 * std::sqrt(ratio))));
}

void RowSet::absorb(const RowSet& other) {
  shapes.insert(other.shapes.begin(), other.shapes.end());
  largest_bytes = std::max(largest_bytes, other.largest_bytes);
}

RowSets::RowSets(const Program& program, TileSizes sizes, std::set<OpId> unsliced)
    : program_(program),
      sizes_(sizes),
      unsliced_(std::move(unsliced)),
      uses_(program),
      layouts_(program, uses_, sizes.large_bytes),
      axes_(program.ops.size()),
      outer_(program.ops.size()),
      first_versions_(program.values.size()),
      members_(name_count()) {
  std::iota(first_versions_.begin(), first_versions_.end(), 0);
  std::vector<ValueId> large;
  std::map<ValueId, std::set<OpId>> ops_of_large;
  std::set<ValueId> lasting;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    const Op& op = program.ops[id];
    const bool is_partial = writes_part(program, op);
    axes_[id] =
        is_pure(op) && (!is_partial || can_write_by_tile(program, op)) ? axes_of(op) : std::nullopt;
    if (is_partial && axes_[id]) {
      first_versions_[op.writes[0].after] = first_versions_[op.writes[0].before];
    }
    for (const ValueId value : op.made) {
      if (program.counted_bytes(value) > sizes.large_bytes) {
        const ValueId first = first_versions_[value];
        ops_of_large[first].insert(uses_.readers[value].begin(), uses_.readers[value].end());
        if (first == value) {
          large.push_back(value);
        }
        if (uses_.lasts[value]) {
          lasting.insert(first);
        }
      }
    }
  }
  std::erase_if(large, [&](ValueId value) { return lasting.contains(value); });
  std::ranges::stable_sort(large, std::greater(),
                           [&](ValueId id) { return program.values[id].bytes; });
  for (const ValueId value : large) {
    std::vector<OpId> ops(ops_of_large[value].begin(), ops_of_large[value].end());
    ops.push_back(program.values[value].producer);
    try_join(value, ops);
  }
}

/// The different ways in which the op sees the value.
std::vector<RowSets::View> RowSets::views_of(OpId id, ValueId value) const {
  std::vector<View> views;
  for_each_ref(program_.ops[id], *axes_[id], [&](const TensorRef& ref, const AxisMap& map) {
    if (ref.value != kNone && first_versions_[ref.value] == value) {
      View view{.meta = layouts_.of(ref), .map = map, .numel = numel_of_value(program_, ref)};
      if (std::ranges::count(views, view) == 0) {
        views.push_back(std::move(view));
      }
    }
  });
  return views;
}

/// The op's outer axes that agree with all these views, and with its earlier values.
AxisMap RowSets::agreed_axes(OpId id, const std::vector<View>& views) const {
  std::optional<AxisMap> agreed = outer_[id].empty() ? std::nullopt : std::optional(outer_[id]);
  for (const auto& [meta, map, numel] : views) {
    const AxisMap own = outer_axes(meta, map, numel);
    agreed = agreed.value_or(own);
    agreed->resize(common_length(*agreed, own));
  }
  return agreed.value_or(AxisMap());
}

/// The slice that the op sees, if treating it as one lets the value be cut into more rows.
std::optional<RowSlice> RowSets::slice_of(OpId id, ValueId value, const std::vector<View>& views) {
  const std::int64_t shared_rows = finest(row_counts(agreed_axes(id, views), *axes_[id]));
  if (views.size() != 1 || unsliced_.contains(id) || shared_rows >= kMaxTiles ||
      views[0].meta.numel() >= views[0].numel) {
    return std::nullopt;
  }
  const auto& [meta, map, numel] = views[0];
  RowSlice slice(meta, map, numel, map.size());
  if (const auto set = sets_.find(set_of_op(id)); set != sets_.end()) {
    // A set of much larger values needs tiles of its own.
    if (set->second.largest_bytes > kLargestWidening * program_.values[value].bytes) {
      return std::nullopt;
    }
    const RowCounts counts = row_counts(slice.axes(), *axes_[id]);
    const std::size_t within_set =
        std::ranges::upper_bound(counts, set->second.levels().back()) - counts.begin();
    slice = {meta, map, numel, std::min(within_set, common_length(slice.axes(), outer_[id]))};
    if (slice.axes().empty() && !outer_[id].empty()) {
      return std::nullopt;
    }
  }
  return slice.levels().back() > shared_rows ? std::optional(slice) : std::nullopt;
}

void RowSets::try_join(ValueId value, const std::vector<OpId>& ops) {
  RowSet merged{.largest_bytes = program_.values[value].bytes};
  std::int64_t needed_rows = 2;
  std::vector<std::pair<OpId, AxisMap>> members;
  std::vector<SliceUse> slices;
  // The op that allows the fewest rows, with their number.
  std::pair coarsest(std::numeric_limits<std::int64_t>::max(), ops[0]);
  for (const OpId id : ops) {
    if (!axes_[id] || !axes_[id]->adds_up) {
      obstacles_.emplace_back(value, id);
      return;
    }
    const std::vector<View> views = views_of(id, value);
    RowCounts counts;
    if (std::optional<RowSlice> slice = slice_of(id, value, views)) {
      counts = slice->levels();
      slices.push_back({.value = value, .op = id, .slice = std::move(*slice)});
    } else {
      counts = row_counts(members.emplace_back(id, agreed_axes(id, views)).second, *axes_[id]);
      if (const auto set = sets_.find(set_of_op(id)); set != sets_.end()) {
        merged.absorb(set->second);
        needed_rows = std::max(
            needed_rows, std::min(set->second.levels().back(), set->second.wanted_tiles(sizes_)));
      }
    }
    coarsest = std::min(coarsest, std::pair(finest(counts), id));
    merged.shapes.insert(std::move(counts));
  }
  if (merged.levels().back() < needed_rows) {
    obstacles_.emplace_back(value, coarsest.second);
    return;
  }
  const int first = members.empty() ? member_for(value) : members[0].first;
  for (const auto& [id, outer] : members) {
    outer_[id] = outer;
    sets_.erase(set_of_op(id));
    members_.unite(first, id);
  }
  members_.unite(first, member_for(value));
  sets_[members_.leader(first)] = std::move(merged);
  for (SliceUse& use : slices) {
    outer_[use.op] = use.slice.axes();
    sets_[set_of_op(use.op)].shapes.insert(row_counts(outer_[use.op], *axes_[use.op]));
    slice_uses_.push_back(std::move(use));
  }
}

}  // namespace refleet::detail
