#include "plan/planner.h"

#include <algorithm>
#include <utility>

#include "plan/annealer.h"
#include "plan/validator.h"

namespace refleet::detail::plan {
namespace {

constexpr double kFreshHeat = 0.1;
constexpr double kRefiningHeat = 0.02;
/// Past a peak of this many budgets, the given order is the worse start.
constexpr Bytes kFarthestBudget = 3;
/// How much more than the given order the last-resort plan may cost, in bytes touched.
constexpr double kLastResortCostRatio = 6;

std::int64_t move_count(const Graph& graph, double effort) {
  constexpr double kMovesPerNode = 400;
  constexpr double kMostMoves = 2e6;
  return static_cast<std::int64_t>(
      std::min(effort * kMovesPerNode * static_cast<double>(graph.nodes.size()), kMostMoves));
}

Plan search(const Graph& graph, const Schedule& start, const Annealing& settings) {
  return validated(graph, anneal(graph, start, settings));
}

Plan refine(const Graph& graph, const Plan& start, Bytes budget, std::int64_t moves) {
  return search(graph, start.schedule, {.budget = budget, .moves = moves, .heat = kRefiningHeat});
}

Plan shrink(const Graph& graph, const Plan& start, double highest_cost, std::int64_t moves) {
  return search(graph, start.schedule,
                {.budget = start.peak,
                 .shrink = true,
                 .highest_cost = highest_cost,
                 .moves = moves,
                 .heat = kFreshHeat});
}

/// The smallest plan found from sizes alone. Measured costs differ from run to run, and a budget
/// that we have once called possible must be possible the next time.
Plan last_resort(const Graph& graph, const Schedule& start, std::int64_t moves) {
  Graph by_size = graph;
  for (Node& node : by_size.nodes) {
    node.cost = 1;
    for (const auto* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        node.cost += static_cast<double>(graph.values[value].bytes);
      }
    }
    for (Overwrite& overwrite : node.overwrites) {
      overwrite.copy_cost = 0;
    }
  }
  const double highest_cost = kLastResortCostRatio * validated(by_size, given_order(graph)).cost;
  return validated(graph, shrink(by_size, validated(by_size, start), highest_cost, moves).schedule);
}

}  // namespace

Plan fit_budget(const Graph& graph, Bytes budget, const SearchOptions& options) {
  check(graph);
  Plan plan = validated(graph, given_order(graph));
  if (plan.peak <= budget) {
    return plan;
  }
  const std::int64_t moves = move_count(graph, options.effort);
  if (!options.start.empty()) {
    Plan refined = refine(graph, validated(graph, options.start), budget,
                          std::min(options.refining_moves, moves));
    if (refined.peak <= budget) {
      return refined;
    }
  }
  const Schedule low_memory_start =
      options.low_memory_start.empty() ? plan.schedule : options.low_memory_start;
  if (lowest_peak(graph) <= budget) {
    const bool is_far = plan.peak / kFarthestBudget > budget;
    plan = search(graph, is_far ? low_memory_start : plan.schedule,
                  {.budget = budget, .moves = moves, .heat = kFreshHeat});
  }
  if (plan.peak <= budget || !options.persists) {
    return plan;
  }
  plan = last_resort(graph, low_memory_start, moves);
  return plan.peak <= budget ? refine(graph, plan, budget, moves) : plan;
}

Plan minimize_peak(const Graph& graph, double plain_cost, const SearchOptions& options) {
  check(graph);
  Plan start = validated(graph, given_order(graph));
  const double highest_cost = 2 * plain_cost;
  std::int64_t moves = move_count(graph, options.effort);
  if (!options.low_memory_start.empty()) {
    if (Plan low_memory_start = validated(graph, options.low_memory_start);
        low_memory_start.cost <= highest_cost) {
      start = std::move(low_memory_start);
    }
  }
  if (!options.start.empty()) {
    if (Plan earlier = validated(graph, options.start); earlier.cost <= highest_cost) {
      start = std::move(earlier);
      moves = std::min(options.refining_moves / 2, moves);
    }
  }
  const Plan smallest = shrink(graph, start, highest_cost, moves);
  return refine(graph, smallest, smallest.peak, moves / 2);
}

}  // namespace refleet::detail::plan
