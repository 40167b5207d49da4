// Translates a program into the planner's graph, which knows only sizes, costs and dependencies,
// and the planner's answer back into a schedule.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/program.h"
#include "ir/reuse.h"
#include "ir/schedule.h"
#include "plan/graph.h"
#include "plan/validator.h"

namespace refleet::detail {

struct ProblemOptions {
  /// By input: its index among the weights of the optimizer's GradientAccumulator, which then takes
  /// its gradient in place of `.grad`; or kNone. Empty if there is no accumulator.
  std::vector<int> weight_of_input;
  bool reuses_buffers = true;
};

/// Node i is op i. One more node at the end stands for handing out the results.
class PlanProblem {
 public:
  /// A `.grad` that the step must create counts against the budget.
  PlanProblem(const Program& program, std::span<const at::Tensor> inputs,
              const ProblemOptions& options);

  [[nodiscard]] const plan::Graph& graph() const { return graph_; }
  /// The program's value behind one of the graph's, or kNone for a gradient.
  [[nodiscard]] ValueId value_of(plan::ValueId value) const { return program_values_[value]; }
  [[nodiscard]] Schedule to_schedule(const plan::Schedule& nodes,
                                     const plan::Simulation& simulation) const;

 private:
  plan::ValueId add_value(ValueId value, plan::Bytes bytes);
  plan::Node make_node(const Op& op);
  void add_gradient(plan::Node& node, const Op& op);
  void add_overwrite(plan::Node& node, std::span<const ValueId> candidates, plan::ValueId output,
                     bool must_copy) const;
  void add_order();
  void add_final_node();
  [[nodiscard]] int weight_of(const Op& op) const;

  const Program& program_;
  ProblemOptions options_;
  double seconds_per_copied_byte_;
  plan::Graph graph_;
  /// By the program's value: the graph's, or kNone for those that exist before the step.
  std::vector<plan::ValueId> graph_values_;
  std::vector<ValueId> program_values_;
  /// By op.
  std::vector<std::optional<Reuse>> reuses_;
  plan::Bytes generator_state_bytes_ = 0;
};

}  // namespace refleet::detail
