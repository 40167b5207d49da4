// Translates a program into the planner's graph, which knows only sizes, costs and dependencies,
// and the planner's answer back into a schedule.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "compile/schedule/job_layout.h"
#include "ir/editing.h"
#include "ir/program.h"
#include "ir/reuse.h"
#include "ir/schedule.h"
#include "plan/graph.h"
#include "plan/validator.h"

namespace refleet::detail {

struct ProblemOptions {
  /// By input: its index among the optimizer's weights, if the optimizer takes its gradient in
  /// place of `.grad`; or kNone. Empty if it takes none.
  std::vector<int> weight_of_input;
  /// By weight: its place in the order in which gradients are sent, if the optimizer holds each one
  /// until then. Empty if it adds them to sums that it has anyway.
  std::vector<int> turn_of_weight;
  bool reuses_buffers = true;
  JobLayout job;
  Offloading offloading;
};

/// Node i is op i. The next node stands for handing out the results, and any others fetch values.
class PlanProblem {
 public:
  /// A `.grad` that the step must create counts against the budget.
  PlanProblem(const Program& program, std::span<const at::Tensor> inputs,
              const ProblemOptions& options);

  [[nodiscard]] const plan::Graph& graph() const { return graph_; }
  /// The program's value behind one of the graph's, or kNone for what the optimizer holds.
  [[nodiscard]] ValueId value_of(plan::ValueId value) const { return program_values_[value]; }
  /// Whether the value is a weight's state that has been fetched for its update.
  [[nodiscard]] bool is_staged(plan::ValueId value) const {
    return staged_weights_.contains(value);
  }
  /// `graph` is this problem's, or what plan::overlap_copies() has made of it.
  [[nodiscard]] Schedule to_schedule(const plan::Graph& graph, const plan::Schedule& nodes,
                                     const plan::Simulation& simulation) const;

 private:
  struct StagedWeight {
    int weight = kNone;
    plan::Bytes block_bytes = 0;
  };

  plan::ValueId add_value(ValueId value, plan::Bytes bytes);
  plan::Node make_node(const Op& op);
  void add_gradient(plan::Node& node, const Op& op);
  void add_overwrite(plan::Node& node, std::span<const ValueId> candidates, plan::ValueId output,
                     bool must_copy) const;
  void find_updates(const Uses& uses);
  void add_inputs_on_host(const Uses& uses);
  void add_hand_over(plan::Node& node, const Op& op, const Uses& uses, const at::Tensor& weight);
  void add_held_gradients();
  void add_order();
  void add_final_node();
  void add_fetches();
  [[nodiscard]] int weight_of(const Op& op) const;
  [[nodiscard]] bool updates(const Op& op) const {
    return !op.is_call() && is_updated_[op.grad_input()];
  }

  const Program& program_;
  ProblemOptions options_;
  double seconds_per_copied_byte_;
  plan::Graph graph_;
  /// By the program's value: the graph's, or kNone for those that are there before the step.
  std::vector<plan::ValueId> graph_values_;
  std::vector<ValueId> program_values_;
  /// By op.
  std::vector<std::optional<Reuse>> reuses_;
  /// By input: how many ops add to its gradient, and whether the only one updates it.
  std::vector<int> gradient_counts_;
  std::vector<bool> is_updated_;
  /// By the graph's value.
  std::map<plan::ValueId, StagedWeight> staged_weights_;
  plan::Bytes generator_state_bytes_ = 0;
};

}  // namespace refleet::detail
