// Finds a schedule that fits a memory budget, by reordering and recomputing nodes. Every plan that
// these functions return has passed the validator.
#pragma once

#include <cstdint>

#include "plan/graph.h"

namespace refleet::detail::plan {

struct SearchOptions {
  /// Scales the number of moves, up to a limit. The search counts moves, not seconds, so that it
  /// repeats exactly.
  double effort = 1;
  /// A schedule of a graph with the same structure, to refine instead of starting afresh.
  Schedule start{};
  /// The most moves to spend on refining `start`. A full search follows if that does not fit.
  std::int64_t refining_moves = 0;
  /// A schedule that needs far less memory than the given order, and does not depend on costs. The
  /// search starts there if the given order is too far from the budget.
  Schedule low_memory_start{};
  /// False skips the last-resort search. The peak of a plan over the budget then promises nothing.
  bool tries_last_resort = true;
};

/// The moves of a full search.
std::int64_t move_count(const Graph& graph, double effort = 1);

/// The cheapest plan within `budget` that a short search near the valid schedule `start` finds, or
/// else the smallest.
Plan refine(const Graph& graph, const Schedule& start, Bytes budget, std::int64_t moves);

/// The cheapest plan found whose peak is at most `budget`. If none is found, the plan returned is
/// over the budget, and its peak is a budget for which this function succeeds whatever the costs.
Plan fit_budget(const Graph& graph, Bytes budget, const SearchOptions& options = {});

/// The smallest plan found that costs at most twice `plain_cost`, or else the given order.
Plan minimize_peak(const Graph& graph, double plain_cost, const SearchOptions& options = {});

}  // namespace refleet::detail::plan
