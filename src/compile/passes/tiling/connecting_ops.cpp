#include "compile/passes/tiling/connecting_ops.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "compile/passes/tiling/row_sets.h"
#include "compile/passes/tiling/rows.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// The tiles of `reader` that read just what the tiles of `maker` make of the operand's value.
std::optional<TiledOp> tiles_that_follow(const Program& program, const Op& reader,
                                         std::size_t operand, const TiledOp& maker) {
  const TensorRef& ref = reader.operands[operand].ref;
  const std::vector<TensorRef>& results = producer_of(program, ref.value)->results;
  const auto result = std::ranges::find(results, ref.value, &TensorRef::value);
  const std::optional<Axes> axes = axes_of(reader);
  if (!axes || !axes->adds_up || result == results.end() || result->meta.dtype != ref.meta.dtype) {
    return std::nullopt;
  }
  const std::int64_t numel = numel_of_value(program, ref);
  const AxisMap outer = outer_axes(ref.meta, axes->operands[operand], numel);
  TiledOp tiled{.group = maker.group, .axes = *axes};
  std::int64_t end = 0;
  for (const auto& [index, made] : maker.tiles) {
    const TensorMeta part = cut(result->meta, maker.axes.results[result - results.begin()], made);
    const std::int64_t first = std::exchange(end, end + part.numel());
    const std::optional<Box> box = part.offset == first && end <= numel
                                       ? box_of(RowRange::of(first, end, numel), outer, *axes)
                                       : std::nullopt;
    if (!box) {
      return std::nullopt;
    }
    tiled.tiles[index] = *box;
  }
  return end == numel ? std::optional(tiled) : std::nullopt;
}

class ConnectingOps {
 public:
  ConnectingOps(const Program& program, std::vector<std::optional<TiledOp>>& tiled)
      : program_(program), tiled_(tiled) {}

  /// `first` and `last` are the group's first and last op.
  void add_to(int group, OpId first, OpId last) {
    std::map<OpId, TiledOp> added;
    for (const OpId id : between(group, first, last)) {
      const Op& op = program_.ops[id];
      // Past a matrix product lies more of the model, and not just the loss.
      if (tiled_[id] || !is_pure(op) || writes_part(program_, op) || op.name().ends_with("mm")) {
        return;
      }
      for (std::size_t index = 0; index < op.operands.size(); ++index) {
        const OpId source = producer(op.operands[index]);
        if (!added.contains(source) && !is_in(source, group)) {
          continue;
        }
        std::optional<TiledOp> own = tiles_that_follow(
            program_, op, index, added.contains(source) ? added.at(source) : *tiled_[source]);
        if (!own) {
          return;
        }
        added.try_emplace(id, std::move(*own));
      }
    }
    for (auto& [id, tiles] : added) {
      tiled_[id] = std::move(tiles);
    }
  }

 private:
  [[nodiscard]] OpId producer(const Operand& operand) const {
    return operand.ref.value == kNone ? kNone : program_.values[operand.ref.value].producer;
  }

  [[nodiscard]] bool is_in(OpId id, int group) const {
    return id != kNone && tiled_[id] && tiled_[id]->group == group;
  }

  /// The ops outside the group that both depend on it and are needed by it.
  [[nodiscard]] std::set<OpId> between(int group, OpId first, OpId last) const {
    std::vector<bool> depends(program_.ops.size());
    const auto reads_group = [&](const Operand& operand) {
      return producer(operand) != kNone && depends[producer(operand)];
    };
    for (OpId id = first; id <= last; ++id) {
      depends[id] = is_in(id, group) || std::ranges::any_of(program_.ops[id].operands, reads_group);
    }
    std::set<OpId> found;
    for (OpId id = last; id >= first; --id) {
      if (!is_in(id, group) && !found.contains(id)) {
        continue;
      }
      for (const Operand& operand : program_.ops[id].operands) {
        if (reads_group(operand) && !is_in(producer(operand), group)) {
          found.insert(producer(operand));
        }
      }
    }
    return found;
  }

  const Program& program_;
  std::vector<std::optional<TiledOp>>& tiled_;
};

}  // namespace

void tile_connecting_ops(const Program& program, std::vector<std::optional<TiledOp>>& tiled) {
  std::map<int, std::vector<OpId>> members;
  std::vector<OpId> tiled_or_guards;
  for (OpId id = 0; id < std::ssize(tiled); ++id) {
    if (tiled[id]) {
      members[tiled[id]->group].push_back(id);
    }
    if (tiled[id] || program.ops[id].guard) {
      tiled_or_guards.push_back(id);
    }
  }
  ConnectingOps connecting(program, tiled);
  for (const auto& [group, ops] : members) {
    // A guard or another group in between ends the loop over the tiles in any case.
    if (std::ranges::includes(
            ops, std::ranges::subrange(std::ranges::lower_bound(tiled_or_guards, ops.front()),
                                       std::ranges::upper_bound(tiled_or_guards, ops.back())))) {
      connecting.add_to(group, ops.front(), ops.back());
    }
  }
}

}  // namespace refleet::detail
