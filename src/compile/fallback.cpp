#include "compile/fallback.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "compile/capture/capture.h"
#include "compile/program_training.h"
#include "eager_budget/budget_core.h"
#include "train/optimizer_core.h"

namespace refleet::detail {

bool Fallback::can_serve(const CompileOptions& options) {
  const DistributedStrategy& strategy = options.strategy;
  // Under a budget, checkpoints only say where a search starts.
  const bool needs_marks = strategy.recompute && !strategy.recompute_configs.checkpoints.empty() &&
                           rule_of(options.memory_budget).kind == BudgetRule::Kind::kNone;
  const std::shared_ptr<OptimizerCore>& optimizer = options.optimizer.core;
  return options.fallback && !DispatchMode::is_capturing() && !EagerBudget::is_entered() &&
         (!needs_marks || (optimizer && optimizer->has_eager_checkpoints()));
}

Fallback::Fallback(const CompileOptions& options, std::string cause)
    : budget_(std::make_shared<BudgetCore>(options.memory_budget)),
      optimizer_(options.optimizer.core),
      cause_(std::move(cause)) {}

Returned Fallback::run(const std::vector<at::Tensor>& arguments, StepFunction& function,
                       double weight) {
  auto abandon = c10::make_scope_exit([&] { function.abandon(); });
  const auto forward = [&] {
    at::Tensor loss = function.forward(arguments);
    require_trainable(loss);
    return loss;
  };
  if (optimizer_) {
    std::shared_ptr<void> scope = optimizer_->enter_forward(budget_.get());
    const at::Tensor loss = forward();
    scope.reset();
    optimizer_->backward(
        loss, weight, [&](const at::Tensor& scaled) { function.backward(scaled); }, budget_.get());
    const auto clear = c10::make_scope_exit([this] { optimizer_->zero_grad(); });
    optimizer_->step({});
  } else {
    require_unweighted(weight);
    budget_->run(function, [&] { function.backward(forward()); });
  }
  abandon.release();
  Returned returned = function.finish();
  for (at::Tensor& tensor : returned.tensors) {
    tensor = tensor.detach();
  }
  return returned;
}

Report Fallback::report() const {
  return budget_->report();
}

}  // namespace refleet::detail
