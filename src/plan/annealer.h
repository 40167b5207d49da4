// Simulated annealing over schedules.
#pragma once

#include <cstdint>
#include <limits>

#include "plan/graph.h"

namespace refleet::detail::plan {

struct Annealing {
  /// With `shrink`, only where the search starts.
  Bytes budget = 0;
  /// Lower the budget each time that it is met, and look for the smallest peak.
  bool shrink = false;
  double highest_cost = std::numeric_limits<double>::infinity();
  std::int64_t moves = 0;
  /// The first temperature, in mean node costs. Keep it low to refine a good start.
  double heat = 0;
  std::uint64_t seed = 0;
};

/// The cheapest schedule seen that keeps the budget; with none, or with `shrink`, the smallest.
Schedule anneal(const Graph& graph, const Schedule& start, const Annealing& settings);

}  // namespace refleet::detail::plan
