// The second stage of fusion: merges kernels that touch the same large value.
#include <algorithm>
#include <ranges>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "compile/passes/fusion/fusion.h"

namespace refleet::detail {
namespace {

constexpr std::ptrdiff_t kMaxMergeDistance = 16;
constexpr std::size_t kMaxMergedResults = 4;

struct MergeCandidate {
  Op op;
  std::optional<BoundExpr> bound;
};

bool reads_any(const Op& op, const std::set<ValueId>& values) {
  return std::ranges::any_of(
      op.operands, [&](const Operand& operand) { return values.contains(operand.ref.value); });
}

/// Takes the ops in order, and tries to merge each with those shortly before it.
class KernelMerger {
 public:
  explicit KernelMerger(const Program& program)
      : program_(program), uses_(program), reads_(program.values.size()) {}

  std::vector<Op> run(const FusionPolicy& policy) {
    for (const Op& op : program_.ops) {
      count_reads(op, 1);
    }
    for (const Op& op : program_.ops) {
      append({.op = op, .bound = policy.lower(program_, uses_, op)});
    }
    std::vector<Op> ops(entries_.size());
    std::ranges::move(entries_ | std::views::transform(&MergeCandidate::op), ops.begin());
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

  void append(MergeCandidate entry) {
    entries_.push_back(std::move(entry));
    std::ptrdiff_t later = std::ssize(entries_) - 1;
    for (std::ptrdiff_t earlier = later - 1;
         entries_[later].bound && earlier >= 0 && later - earlier <= kMaxMergeDistance; --earlier) {
      if (const std::optional<std::ptrdiff_t> place = merge(earlier, later)) {
        earlier = later = *place;
      }
    }
  }

  /// Whether the two share a large value, and belong to the same tile and checkpointed segment.
  [[nodiscard]] bool should_merge(const MergeCandidate& earlier,
                                  const MergeCandidate& later) const {
    const Op& first = earlier.op;
    const Op& second = later.op;
    const auto segment_of = [](const OpSource& source) {
      const bool is_marked = !source.in_backward && source.recompute_id != kNone;
      return is_marked ? std::pair(source.recompute_id, source.excluded_from_recompute)
                       : std::pair(kNone, false);
    };
    return earlier.bound && first.source.tile == second.source.tile &&
           segment_of(first.source) == segment_of(second.source) &&
           std::ranges::any_of(later.bound->inputs, [&](const BoundExpr::Input& input) {
             return program_.values[input.value].bytes >= earlier.bound->expr.numel() &&
                    (earlier.bound->reads(input.value) ||
                     std::ranges::count(first.made, input.value) > 0);
           });
  }

  /// For each op between the two, whether it must move after the merged kernel. Returns nothing if
  /// the later kernel needs such an op, or if one cannot move.
  [[nodiscard]] std::optional<std::vector<bool>> find_followers(std::ptrdiff_t earlier,
                                                                std::ptrdiff_t later) const {
    const std::vector<ValueId>& own = entries_[earlier].op.made;
    std::set<ValueId> late(own.begin(), own.end());
    std::vector<bool> follows;
    bool has_late_effect = false;
    for (const auto& [op, bound] : std::span(entries_).subspan(earlier + 1, later - earlier - 1)) {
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

  /// The earlier kernel's results that something other than the later kernel needs.
  [[nodiscard]] std::vector<ValueId> still_needed(const MergeCandidate& earlier,
                                                  const MergeCandidate& later) const {
    std::vector<ValueId> needed = earlier.bound->outputs;
    std::erase_if(needed, [&](ValueId value) {
      const auto reads_it = [&](const Operand& operand) { return operand.ref.value == value; };
      return !uses_.lasts[value] &&
             reads_[value] == std::ranges::count_if(later.op.operands, reads_it);
    });
    return needed;
  }

  /// Returns the position of the merged kernel, or nothing if the two cannot merge.
  std::optional<std::ptrdiff_t> merge(std::ptrdiff_t earlier, std::ptrdiff_t later) {
    const MergeCandidate& first = entries_[earlier];
    MergeCandidate& second = entries_[later];
    const auto follows =
        should_merge(first, second) ? find_followers(earlier, later) : std::nullopt;
    std::optional<BoundExpr> both =
        follows ? merged(*second.bound, *first.bound, still_needed(first, second)) : std::nullopt;
    if (!both || both->outputs.size() > kMaxMergedResults) {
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
    second = {.op = std::move(op), .bound = std::move(both)};

    std::vector<MergeCandidate> order;
    std::vector<MergeCandidate> followers;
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

  const Program& program_;
  Uses uses_;
  /// For each value, how many operands refer to it.
  std::vector<std::ptrdiff_t> reads_;
  std::vector<MergeCandidate> entries_;
};

}  // namespace

void fuse_multi_output(Program& program, const FusionPolicy& policy) {
  program.set_ops(KernelMerger(program).run(policy));
}

}  // namespace refleet::detail
