#include "compile/passes/tiling/tile_order.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

namespace refleet::detail {
namespace {

/// An op's turn in a loop is its tile's index, or one of these.
constexpr int kBeforeLoop = -1;
constexpr int kAfterLoop = std::numeric_limits<int>::max();

/// Collects one loop over a group's tiles, with the untiled ops that stood among them.
class TileLoop {
 public:
  explicit TileLoop(std::vector<Op>& ordered) : ordered_(ordered) {}

  void add(Op op) {
    const bool is_tiled = op.source.tile.group != kNone;
    if (op.guard || (is_tiled && (op.source.tile.group != group_ ||
                                  earliest_turn(op) > op.source.tile.index))) {
      close();
    }
    if (is_tiled) {
      group_ = op.source.tile.group;
    } else if (group_ == kNone) {
      ordered_.push_back(std::move(op));
      return;
    }
    const bool waits =
        op.has_side_effect || earliest_turn(op) != kBeforeLoop || (op.rng() && has_late_rng_);
    const int turn = is_tiled ? op.source.tile.index : waits ? kAfterLoop : kBeforeLoop;
    has_late_rng_ = has_late_rng_ || (op.rng() && waits);
    for (const ValueId value : op.made) {
      turns_[value] = turn;
    }
    ops_.emplace_back(turn, std::move(op));
  }

  void close() {
    // Untiled ops after the last tile stay after the loop.
    for (auto entry = ops_.rbegin();
         entry != ops_.rend() && entry->second.source.tile.group == kNone; ++entry) {
      entry->first = kAfterLoop;
    }
    std::ranges::stable_sort(ops_, {}, &std::pair<int, Op>::first);
    for (auto& [turn, op] : ops_) {
      ordered_.push_back(std::move(op));
    }
    ops_.clear();
    turns_.clear();
    group_ = kNone;
    has_late_rng_ = false;
  }

 private:
  [[nodiscard]] int earliest_turn(const Op& op) const {
    int turn = kBeforeLoop;
    for (const Operand& operand : op.operands) {
      if (const auto found = turns_.find(operand.ref.value); found != turns_.end()) {
        turn = std::max(turn, found->second);
      }
    }
    return turn;
  }

  std::vector<Op>& ordered_;
  int group_ = kNone;
  std::vector<std::pair<int, Op>> ops_;
  std::unordered_map<ValueId, int> turns_;
  bool has_late_rng_ = false;
};

}  // namespace

void order_by_tile(Program& program) {
  std::vector<Op> ordered;
  TileLoop loop(ordered);
  for (Op& op : program.ops) {
    loop.add(std::move(op));
  }
  loop.close();
  program.set_ops(std::move(ordered));
}

std::vector<OpId> repeat_tiles(const Program& program) {
  std::vector<OpId> order;
  std::vector<int> ran_in_loop(program.ops.size());
  int loop = 0;
  Tile latest;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    const Tile tile = program.ops[id].source.tile;
    if (tile.group != kNone) {
      loop += tile.group != latest.group || tile.index < latest.index ? 1 : 0;
      latest = tile;
    }
    std::vector<OpId> chain{id};
    ran_in_loop[id] = loop;
    for (std::size_t next = 0; next < chain.size() && tile.group != kNone; ++next) {
      for (const Operand& operand : program.ops[chain[next]].operands) {
        const ValueId value = operand.ref.value;
        const OpId producer = value == kNone ? kNone : program.values[value].producer;
        if (producer != kNone && program.ops[producer].source.tile == tile &&
            std::exchange(ran_in_loop[producer], loop) != loop) {
          chain.push_back(producer);
        }
      }
    }
    std::ranges::sort(chain);
    order.insert(order.end(), chain.begin(), chain.end());
  }
  return order;
}

}  // namespace refleet::detail
