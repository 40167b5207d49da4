// What an optimizer adds to a compiled step: autocast, loss scaling, gradient accumulation,
// all-reduces and the update of the weights.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/options.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "compile/execute/executor.h"

namespace refleet::detail {

/// For a step with no optimizer. Throws std::invalid_argument unless the weight is 1.
void require_unweighted(double weight);

/// Merges in the optimizer's strategy, and that strategy's budget, limits and `exact`. Throws
/// std::invalid_argument where they contradict each other, or would have no effect.
CompileOptions resolve_options(CompileOptions options);

/// The optimizer may be null, and nothing is added then.
class ProgramTraining {
 public:
  using Action = std::function<Returned(const StepCall&, StepFunction&)>;

  explicit ProgramTraining(std::shared_ptr<OptimizerCore> optimizer)
      : optimizer_(std::move(optimizer)) {}

  /// `action` gets a function that runs under autocast and scales its loss. run() makes that one
  /// micro-batch, followed by the optimizer's step.
  [[nodiscard]] Returned run(const StepCall& call, StepFunction& function, double weight,
                             const Action& action) const;
  void prepare(const StepCall& call, StepFunction& function, const Action& action) const;

  /// All that a plan depends on here, as part of a cache key.
  [[nodiscard]] std::string key() const;
  /// The value for ProblemOptions::weight_of_input.
  [[nodiscard]] std::vector<int> weights_of(std::span<const at::Tensor> inputs,
                                            bool updates_in_backward) const;
  /// The value for ProblemOptions::turn_of_weight.
  [[nodiscard]] std::vector<int> turns() const;
  /// Puts each bucket's all-reduce after its last gradient and after the bucket before it. So all
  /// ranks start them in one order, whatever their plans, and none before the last guard.
  void add_all_reduces(Schedule& schedule) const;
  [[nodiscard]] GradientSink sink() const;
  /// The main program's text, between the start-up program and the update.
  [[nodiscard]] std::string full_listing(const std::string& main) const;

 private:
  [[nodiscard]] Returned wrapped(const StepCall& call, StepFunction& function,
                                 const Action& action) const;

  std::shared_ptr<OptimizerCore> optimizer_;
};

}  // namespace refleet::detail
