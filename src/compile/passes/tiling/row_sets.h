// The first step in finding tile groups. A row set is a set of ops that all see the same rows:
// those of the large values between them. In `loss(logits[:, :-1].contiguous())` the product and
// its backward work on all rows, and the copy and the loss form another set, on a slice of them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "compile/passes/tiling/row_layouts.h"
#include "compile/passes/tiling/rows.h"
#include "ir/program.h"

namespace refleet::detail {

/// A slice may be copied to a wider dtype, which takes up to this many times the bytes.
inline constexpr std::int64_t kLargestWidening = 4;

class UnionFind {
 public:
  explicit UnionFind(std::size_t count);

  int leader(int member);
  /// The leader of `kept` leads both.
  void unite(int kept, int other) { leaders_[leader(other)] = leader(kept); }

 private:
  std::vector<int> leaders_;
};

struct RowSet {
  [[nodiscard]] RowCounts levels() const { return common_levels(shapes); }
  [[nodiscard]] std::int64_t wanted_tiles(TileSizes sizes) const;
  void absorb(const RowSet& other);

  std::set<RowCounts> shapes;
  std::int64_t largest_bytes = 0;
};

/// An op that reads or writes a slice of a large value's rows.
struct SliceUse {
  ValueId value;
  OpId op;
  RowSlice slice;
};

/// Each large value, from the largest down, joins the sets of its producer and its readers, unless
/// they disagree about its rows with the sets so far.
class RowSets {
 public:
  /// The ops in `unsliced` are cut only along those axes in which they see all of a value's rows.
  RowSets(const Program& program, TileSizes sizes, std::set<OpId> unsliced);

  /// A set is named by its leader. An op that is in no set has a name too, which sets() lacks.
  int set_of_op(OpId id) { return members_.leader(id); }
  int set_of_value(ValueId value) { return members_.leader(member_for(value)); }
  [[nodiscard]] std::size_t name_count() const { return axes_.size() + first_versions_.size(); }
  [[nodiscard]] const std::map<int, RowSet>& sets() const { return sets_; }
  [[nodiscard]] const std::vector<SliceUse>& slice_uses() const { return slice_uses_; }
  [[nodiscard]] const std::optional<Axes>& axes(OpId id) const { return axes_[id]; }
  /// The op's axes that run along its set's rows, outermost first.
  [[nodiscard]] const AxisMap& outer(OpId id) const { return outer_[id]; }
  /// The values that could not be joined, each with the op that prevented it.
  [[nodiscard]] const std::vector<std::pair<ValueId, OpId>>& obstacles() const {
    return obstacles_;
  }

 private:
  struct View {
    TensorMeta meta;
    AxisMap map;
    std::int64_t numel;
    bool operator==(const View&) const = default;
  };

  [[nodiscard]] int member_for(ValueId value) const {
    return static_cast<int>(axes_.size()) + value;
  }
  [[nodiscard]] std::vector<View> views_of(OpId id, ValueId value) const;
  [[nodiscard]] AxisMap agreed_axes(OpId id, const std::vector<View>& views) const;
  std::optional<RowSlice> slice_of(OpId id, ValueId value, const std::vector<View>& views);
  void try_join(ValueId value, const std::vector<OpId>& ops);

  const Program& program_;
  TileSizes sizes_;
  std::set<OpId> unsliced_;
  Uses uses_;
  RowLayouts layouts_;
  /// By op.
  std::vector<std::optional<Axes>> axes_;
  std::vector<AxisMap> outer_;
  /// By value. A write to a part keeps the rest, so all such versions are joined as the first one.
  std::vector<ValueId> first_versions_;
  /// Of the ops, and after them the values.
  UnionFind members_;
  std::map<int, RowSet> sets_;
  std::vector<SliceUse> slice_uses_;
  std::vector<std::pair<ValueId, OpId>> obstacles_;
};

/// Whether the op writes over some of a value's elements and keeps the others.
bool writes_part(const Program& program, const Op& op);

}  // namespace refleet::detail
