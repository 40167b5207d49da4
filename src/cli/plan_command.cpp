// `refleet plan`: runs the planner on a graph file and prints the schedule.
#include <refleet/budget.h>
#include <refleet/errors.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>

#include "base/format.h"
#include "base/sizes.h"
#include "cli/commands.h"
#include "cli/graph_file.h"
#include "plan/planner.h"
#include "plan/validator.h"

namespace refleet::cli {
namespace {

namespace planner = detail::plan;
using detail::BudgetRule;
using nlohmann::ordered_json;

/// Nobody waits on a training step here, so a small graph gets a longer search.
double effort_for(const planner::Graph& graph) {
  return std::clamp(1000.0 / static_cast<double>(graph.nodes.size() + 1), 1.0, 3.0);
}

[[noreturn]] std::int64_t refuse_auto() {
  throw std::invalid_argument(
      "a graph file has no device, so the budget cannot be \"auto\"; give a size or a share");
}

ordered_json whole_if_possible(double number) {
  const bool is_whole = std::floor(number) == number && number < 0x1p63;
  return is_whole ? ordered_json(static_cast<std::int64_t>(number)) : ordered_json(number);
}

}  // namespace

void plan(const PlanOptions& options) {
  const BudgetRule rule = detail::parse_budget(options.budget);
  const GraphFile file = read_graph_file(options.graph);
  const planner::Simulation plain = planner::validate(file.graph, planner::given_order(file.graph));
  std::optional<planner::Bytes> budget = detail::resolve_budget(rule, plain.peak, refuse_auto);
  budget = budget == detail::kUnlimitedBytes ? plain.peak : budget;
  const planner::SearchOptions search{.effort = effort_for(file.graph)};
  planner::Plan found = budget ? planner::fit_budget(file.graph, *budget, search)
                               : planner::minimize_peak(file.graph, plain.cost, search);
  if (budget && found.peak > *budget) {
    throw BudgetError(format("no schedule fits the budget of {}. The smallest peak found is "
                             "{}; raise the budget to that.",
                             *budget, found.peak),
                      found.peak);
  }
  for (planner::NodeId& node : found.schedule) {
    node = file.index_in_file[node];
  }
  const double overhead = plain.cost > 0 ? (found.cost / plain.cost) - 1 : 0;
  const ordered_json result{{"schedule", found.schedule},
                            {"peak", found.peak},
                            {"cost", whole_if_possible(found.cost)},
                            {"budget", budget.value_or(found.peak)},
                            {"plain_peak", plain.peak},
                            {"plain_cost", whole_if_possible(plain.cost)},
                            {"overhead", overhead}};
  if (options.json) {
    std::cout << result << '\n';
    return;
  }
  for (const auto& [name, value] : result.items()) {
    std::cout << format("{:<12}{}\n", name,
                        name == "overhead" ? format("{:.2f}%", 100 * overhead) : value.dump());
  }
}

}  // namespace refleet::cli
