#include "passes/budget_pass.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "passes/clone_segments.h"
#include "passes/defer_gradients.h"
#include "passes/mark_segments.h"
#include "passes/pack_masks.h"
#include "passes/plan_problem.h"
#include "plan/planner.h"
#include "plan/validator.h"
#include "program/verifier.h"
#include "runtime/memory_meter.h"

namespace refleet::detail {
namespace {

/// Refining an earlier plan gets about a quarter of a plain step's time.
constexpr double kRefiningMovesPerSecond = 80'000;

bool same_sizes(const plan::Graph& left, const plan::Graph& right) {
  return std::ranges::equal(left.values, right.values, {}, &plan::Value::bytes,
                            &plan::Value::bytes);
}

plan::SearchOptions search_options(const PlannedProgram& planned,
                                   std::span<const PlannedProgram* const> earlier) {
  plan::SearchOptions options;
  for (const PlannedProgram* other : earlier) {
    if (!plan::same_structure(other->graph, planned.graph)) {
      continue;
    }
    if (same_sizes(other->graph, planned.graph)) {
      return {.start = other->plan.schedule, .refining_moves = 0};
    }
    if (options.start.size() < other->plan.schedule.size() &&
        options.start.size() <= planned.graph.nodes.size()) {
      options.start = other->plan.schedule;
    }
  }
  options.refining_moves =
      static_cast<std::int64_t>(kRefiningMovesPerSecond * planned.plain_seconds);
  return options;
}

void describe_peak(PlannedProgram& planned, const PlanProblem& problem,
                   const plan::Simulation& simulation) {
  const plan::NodeId node = planned.plan.schedule[simulation.peak_step];
  planned.peak_op = node + 1 == std::ssize(planned.graph.nodes) ? kNone : node;
  planned.temporary_bytes_at_peak = planned.graph.nodes[node].temporary;
  for (const plan::ValueId value : simulation.live_at_peak) {
    const plan::Bytes bytes = planned.graph.values[value].bytes;
    if (problem.value_of(value) == kNone) {
      planned.gradient_bytes_at_peak += bytes;
    } else if (bytes > 0) {
      planned.values_at_peak.push_back(problem.value_of(value));
    }
  }
}

}  // namespace

bool PlannedProgram::suits(std::span<const at::Tensor> inputs) const {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!room_for_gradient[index] && !inputs[index].grad().defined()) {
      return false;
    }
  }
  return true;
}

PlannedProgram plan_program(const Program& captured, std::span<const at::Tensor> inputs,
                            std::optional<std::int64_t> budget, const PassOptions& passes,
                            std::span<const PlannedProgram* const> earlier) {
  PlannedProgram planned;
  Program& program = planned.program = captured;
  mark_segments(program, passes.recompute);
  defer_gradients(program);
  const ProblemOptions problem_options{.weight_of_input = passes.weight_of_input,
                                       .reuses_buffers = passes.optimizes};
  const plan::Graph plain_graph = PlanProblem(program, inputs, problem_options).graph();
  const plan::Simulation plain = plan::validate(plain_graph, plan::given_order(plain_graph));
  planned.plain_seconds = plain.cost;
  if (passes.optimizes && (!budget || plain.peak > *budget)) {
    pack_masks(program);
  }
  verify(program);

  const PlanProblem problem(program, inputs, problem_options);
  planned.graph = problem.graph();
  planned.room_for_gradient.assign(inputs.size(), true);
  for (const Op& op : program.ops) {
    if (!op.handle &&
        (passes.weight_of_input.empty() || passes.weight_of_input[op.leaf] == kNone)) {
      planned.room_for_gradient[op.leaf] = !inputs[op.leaf].grad().defined();
    }
  }
  plan::Schedule marked = clone_segments(program);
  marked.push_back(static_cast<plan::NodeId>(program.ops.size()));
  plan::SearchOptions options = search_options(planned, earlier);
  if (options.start.empty() && marked.size() > planned.graph.nodes.size()) {
    options = {.start = marked, .refining_moves = std::numeric_limits<std::int64_t>::max()};
  }
  if (budget == kUnlimitedBytes) {
    planned.plan = plan::validated(planned.graph, std::move(marked));
  } else {
    planned.plan = budget ? plan::fit_budget(planned.graph, *budget, options)
                          : plan::minimize_peak(planned.graph, plain.cost, options);
  }
  const plan::Simulation simulation = plan::validate(planned.graph, planned.plan.schedule);
  planned.schedule = problem.to_schedule(planned.plan.schedule, simulation);
  describe_peak(planned, problem, simulation);
  return planned;
}

}  // namespace refleet::detail
