#include "compile/passes/fusion/merging.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "compile/passes/fusion/composition.h"

namespace refleet::detail {
namespace {

constexpr std::ptrdiff_t kFarthestPartner = 16;
constexpr std::size_t kMostResults = 4;

struct Entry {
  Op op;
  std::optional<BoundExpr> formula;
};

bool reads_any(const Op& op, const std::set<ValueId>& values) {
  return std::ranges::any_of(
      op.operands, [&](const Operand& operand) { return values.contains(operand.ref.value); });
}

class Merger {
 public:
  Merger(Program& program, const Fusable& fusable)
      : program_(program), uses_(program), reads_(program.values.size()) {
    for (const Op& op : program.ops) {
      count_reads(op, 1);
    }
    for (const Op& op : program.ops) {
      append({.op = op, .formula = fusable.formula_of(program, uses_, op)});
    }
  }

  std::vector<Op> take_ops() {
    std::vector<Op> ops;
    ops.reserve(entries_.size());
    for (Entry& entry : entries_) {
      ops.push_back(std::move(entry.op));
    }
    return ops;
  }

 private:
  void count_reads(const Op& op, int change) {
    for (const Operand& operand : op.operands) {
      if (operand.ref.value != kNone) {
        reads_[operand.ref.value] += change;
      }
    }
  }

  void append(Entry entry) {
    entries_.push_back(std::move(entry));
    std::ptrdiff_t later = std::ssize(entries_) - 1;
    for (std::ptrdiff_t earlier = later - 1;
         entries_[later].formula && earlier >= 0 && later - earlier <= kFarthestPartner;
         --earlier) {
      if (const std::optional<std::ptrdiff_t> place = merge(earlier, later)) {
        earlier = later = *place;
      }
    }
  }

  [[nodiscard]] bool is_large(ValueId value, const BoundExpr& formula) const {
    return program_.values[value].bytes >= formula.expr.numel();
  }

  [[nodiscard]] bool are_partners(const Entry& earlier, const Entry& later) const {
    const Op& first = earlier.op;
    const Op& second = later.op;
    const auto is_marked = [](const Op& op) {
      return !op.source.in_backward && op.source.recompute_id != kNone;
    };
    const bool keeps_marks =
        (!is_marked(first) && !is_marked(second)) ||
        (is_marked(first) && is_marked(second) &&
         first.source.recompute_id == second.source.recompute_id &&
         first.source.excluded_from_recompute == second.source.excluded_from_recompute);
    return earlier.formula && first.source.tile == second.source.tile && keeps_marks &&
           std::ranges::any_of(later.formula->inputs, [&](const BoundExpr::Input& input) {
             return is_large(input.value, *earlier.formula) &&
                    (earlier.formula->reads(input.value) ||
                     std::ranges::count(first.made, input.value) > 0);
           });
  }

  /// Of the ops between the two, those that must follow the first. Nothing if the second needs one
  /// of them, or if one cannot move.
  [[nodiscard]] std::optional<std::vector<bool>> find_followers(std::ptrdiff_t earlier,
                                                                std::ptrdiff_t later) const {
    const std::vector<ValueId>& own = entries_[earlier].op.made;
    std::set<ValueId> late(own.begin(), own.end());
    std::vector<bool> follows;
    bool has_late_effect = false;
    for (const auto& [op, formula] :
         std::span(entries_).subspan(earlier + 1, later - earlier - 1)) {
      follows.push_back(reads_any(op, late) || (op.has_side_effect && has_late_effect));
      if (op.guard || (follows.back() && op.rng())) {
        return std::nullopt;
      }
      if (follows.back()) {
        late.insert(op.made.begin(), op.made.end());
        has_late_effect = has_late_effect || op.has_side_effect;
      }
    }
    std::erase_if(late, [&](ValueId value) { return std::ranges::count(own, value) > 0; });
    return reads_any(entries_[later].op, late) ? std::nullopt : std::optional(follows);
  }

  /// The first one's results that anything but the second needs.
  [[nodiscard]] std::vector<ValueId> still_needed(const Entry& earlier, const Entry& later) const {
    std::vector<ValueId> needed = earlier.formula->outputs;
    std::erase_if(needed, [&](ValueId value) {
      const auto reads_it = [&](const Operand& operand) { return operand.ref.value == value; };
      return !uses_.lasts[value] &&
             reads_[value] == std::ranges::count_if(later.op.operands, reads_it);
    });
    return needed;
  }

  /// Returns where the merged kernel stands.
  std::optional<std::ptrdiff_t> merge(std::ptrdiff_t earlier, std::ptrdiff_t later) {
    const Entry& first = entries_[earlier];
    Entry& second = entries_[later];
    const auto follows =
        are_partners(first, second) ? find_followers(earlier, later) : std::nullopt;
    std::optional<BoundExpr> both =
        follows ? merged(*second.formula, *first.formula, still_needed(first, second))
                : std::nullopt;
    if (!both || both->outputs.size() > kMostResults) {
      return std::nullopt;
    }
    // Recomputing one large result of forward must not need the inputs of another.
    const auto large =
        std::ranges::count(both->expr.results, false, &FusedExpr::Result::is_per_row);
    if (large > 1 && !first.op.source.in_backward) {
      return std::nullopt;
    }
    Op op = both->to_kernel(program_, second.op);
    op.cost.seconds += first.op.cost.seconds;
    count_reads(first.op, -1);
    count_reads(second.op, -1);
    count_reads(op, 1);
    second = {.op = std::move(op), .formula = std::move(both)};

    std::vector<Entry> order;
    std::vector<Entry> followers;
    for (std::ptrdiff_t index = earlier + 1; index < later; ++index) {
      ((*follows)[index - earlier - 1] ? followers : order).push_back(std::move(entries_[index]));
    }
    const std::ptrdiff_t place = earlier + std::ssize(order);
    order.push_back(std::move(second));
    std::ranges::move(followers, std::back_inserter(order));
    std::ranges::move(order, entries_.begin() + earlier);
    entries_.erase(entries_.begin() + later);
    return place;
  }

  Program& program_;
  Uses uses_;
  /// By value: how many operands refer to it.
  std::vector<std::ptrdiff_t> reads_;
  std::vector<Entry> entries_;
};

}  // namespace

void merge_kernels(Program& program, const Fusable& fusable) {
  program.set_ops(Merger(program, fusable).take_ops());
}

}  // namespace refleet::detail
