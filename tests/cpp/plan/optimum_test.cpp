// The planner against an exhaustive search.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <set>
#include <tuple>
#include <vector>

#include "plan/planner.h"
#include "plan/random.h"
#include "plan/validator.h"

namespace refleet::detail::plan {
namespace {

constexpr int kForwardNodes = 6;
constexpr int kNodes = 2 * kForwardNodes;

/// Node i makes value i. The second half reads the first in reverse.
Graph training_graph(Random& random) {
  Graph graph;
  for (NodeId id = 0; id < kNodes; ++id) {
    std::set<ValueId> inputs;
    if (id > 0) {
      inputs.insert(std::max(id - 1 - (random.chance(0.2) ? 1 : 0), 0));
    }
    if (id > kForwardNodes) {
      inputs.insert(kNodes - 1 - id);
    }
    graph.nodes.push_back({.cost = static_cast<double>(1 + random.below(9)),
                           .inputs = {inputs.begin(), inputs.end()},
                           .outputs = {id}});
    graph.values.push_back({.bytes = 1 + random.below(9)});
  }
  return graph;
}

/// Dijkstra's search over the sets of nodes that have run, and of values that are held.
std::optional<double> lowest_cost(const Graph& graph, Bytes budget) {
  using State = std::tuple<double, unsigned, unsigned>;
  std::priority_queue<State, std::vector<State>, std::greater<>> open;
  std::vector<bool> seen(std::size_t{1} << (2 * kNodes));
  for (open.emplace(0, 0, 0); !open.empty();) {
    const auto [cost, ran, held] = open.top();
    open.pop();
    if (ran + 1 == 1U << kNodes) {
      return cost;
    }
    if (seen[(ran << kNodes) | held]) {
      continue;
    }
    seen[(ran << kNodes) | held] = true;
    const auto holds = [&](ValueId value) { return ((held >> value) & 1U) != 0; };
    Bytes live = 0;
    for (ValueId value = 0; value < kNodes; ++value) {
      live += holds(value) ? graph.values[value].bytes : 0;
    }
    for (NodeId id = 0; id < kNodes; ++id) {
      if (holds(id)) {
        open.emplace(cost, ran, held & ~(1U << id));
      } else if (live + graph.values[id].bytes <= budget &&
                 std::ranges::all_of(graph.nodes[id].inputs, holds)) {
        open.emplace(cost + graph.nodes[id].cost, ran | (1U << id), held | (1U << id));
      }
    }
  }
  return std::nullopt;
}

TEST(Planner, FindsTheOptimumOfSmallGraphs) {
  int solvable = 0;
  int optimal = 0;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    Random random(seed);
    const Graph graph = training_graph(random);
    for (const int percent : {85, 70}) {
      const Bytes budget = validate(graph, given_order(graph)).peak * percent / 100;
      const Plan plan = fit_budget(graph, budget);
      const std::optional<double> best = lowest_cost(graph, budget);
      ASSERT_EQ(plan.peak <= budget, best.has_value()) << seed << " " << percent;
      if (best) {
        EXPECT_GE(plan.cost, *best);
        EXPECT_LE(plan.cost, 1.1 * *best) << seed << " " << percent;
        ++solvable;
        optimal += plan.cost == *best ? 1 : 0;
      }
    }
  }
  EXPECT_GE(solvable, 40);
  EXPECT_GE(optimal, solvable * 9 / 10);
}

}  // namespace
}  // namespace refleet::detail::plan
