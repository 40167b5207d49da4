// The calls that a training loop makes on an OptimizerCore: forward, backward, step and flush.
#include "train/optimizer_core.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/interruption.h"
#include "eager_budget/eager_budget.h"
#include "interop/dispatch/dispatch_mode.h"
#include "recompute/region_settings.h"
#include "train/gradients/plain_backward_hooks.h"

namespace refleet::detail {

void OptimizerCore::require_no_capture() {
  if (DispatchMode::is_capturing()) {
    throw std::invalid_argument(
        "cannot compile the step: its loss function uses the optimizer. Only return the loss, and "
        "give the optimizer to compile as `optimizer`.");
  }
}

std::shared_ptr<void> OptimizerCore::enter_forward(EagerBudget* budget) {
  const DistributedStrategy& strategy = composition_.strategy;
  auto scopes = std::make_shared<std::array<std::shared_ptr<void>, 3>>();
  if (budget != nullptr && c10::GradMode::is_enabled() && !DispatchMode::is_capturing()) {
    (*scopes)[0] = budget->enter_forward(*adapter_);
    has_entered_forward_ = true;
  }
  if (strategy.amp) {
    (*scopes)[1] = enter_autocast(device_.type(), amp_dtype(strategy.amp_configs), cast_lists_);
  }
  if (strategy.recompute && strategy.recompute_configs.enable_offload) {
    (*scopes)[2] = offload_regions();
  }
  return scopes;
}

Report OptimizerCore::report() const {
  if (!budget_) {
    throw std::runtime_error(
        "the strategy has no memory budget to report on; set recompute_configs.memory_budget");
  }
  return budget_->report();
}

void OptimizerCore::require_eager_recompute() {
  const RecomputeConfigs& configs = composition_.strategy.recompute_configs;
  if (!composition_.strategy.recompute) {
    return;
  }
  if (!configs.checkpoints.empty() && !adapter_->has_eager_checkpoints()) {
    throw std::invalid_argument(
        "recompute_configs.checkpoints, in C++, needs a program; give this optimizer to compile, "
        "or mark regions with recompute() instead");
  }
  if (budget_) {
    if (!has_entered_forward_) {
      throw std::invalid_argument(
          "recompute_configs.memory_budget has not seen forward; compute the loss inside the "
          "optimizer's autocast(), or give the optimizer to compile");
    }
    return;
  }
  if (std::exchange(regions_at_set_up_, std::nullopt) == regions_run()) {
    adapter_->warn(
        "recompute is on, but forward has recomputed nothing. Name checkpoints, mark regions with "
        "recompute(), or compile the step with a memory budget");
  }
}

void OptimizerCore::zero_grad() const {
  for (const Weight& weight : weights_.all()) {
    weight.parameter.mutable_grad().reset();
  }
}

void OptimizerCore::backward(const at::Tensor& loss, double weight, const Backward& run) {
  require_eager_recompute();
  backward(loss, weight, run, budget_.get());
}

void OptimizerCore::backward(const at::Tensor& loss, double weight, const Backward& run,
                             EagerBudget* budget) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw std::invalid_argument(
        "the loss must be a scalar that requires a gradient; reduce it with mean() or sum(), and "
        "compute it outside no_grad");
  }
  begin(weight);
  at::Tensor scaled = updater_->scaler() ? updater_->scaler()->scaled(loss) : loss;
  try {
    is_in_backward_ = true;
    const std::shared_ptr<void> claim = PlainBackwardHooks::claim_network();
    const auto leave = c10::make_scope_exit([this] { is_in_backward_ = false; });
    if (accumulator_) {
      accumulator_->open();
      scaled = accumulator_->weighted(scaled);
    }
    if (accumulator_ && !is_fully_sharded_) {
      hooks_ = std::make_unique<GradientHooks>(
          weights_, *accumulator_, GradientHooks::graph_of(scaled), saw_nested_backward_);
    }
    if (budget != nullptr) {
      budget->run(*adapter_, [&] { run(scaled); });
    } else {
      run(scaled);
    }
  } catch (...) {
    zero_grad();
    fail();
    if (is_fully_sharded_) {
      adapter_->forget_failed_backward();
    }
    throw;
  }
  if (hooks_) {
    hooks_->end_backward();
    saw_nested_backward_ = hooks_->saw_nested_backward();
  }
  end(loss);
}

void OptimizerCore::update() {
  hold_interruptions(true);
  const std::vector<ParameterGroup> groups = checked_groups();
  for (const NamedTensor& added : weights_.new_parameters(groups, *adapter_)) {
    if (accumulator_ && added.tensor.grad().defined()) {
      throw std::runtime_error(format(
          "the parameter '{}' joined the optimizer between backward and step; add it earlier",
          added.name));
    }
  }
  if (is_fully_sharded_) {
    adapter_->require_reduced();
    adapter_->reshard();
  }
  is_cycle_complete_ = false;
  const auto mark_stale = c10::make_scope_exit([this] { mark_gradients_stale(); });
  const bool has_grad_scaler = std::exchange(has_grad_scaler_, false) ||
                               (accumulator_ && accumulator_->news().any_has_grad_scaler);
  updater_->update(groups, total_loss_.defined() ? total_loss_.item<double>() / loss_weight_ : NAN,
                   has_grad_scaler);
}

at::Tensor OptimizerCore::step(const OptimizerAdapter::Closure& closure) {
  require_no_capture();
  if (adapter_->kind() == OptimizerAdapter::Kind::kLbfgs) {
    return step_lbfgs(closure);
  }
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode recording(true);
    loss = closure();
  }
  count_plain_backward();
  awaits_step_ = false;
  if (is_cycle_complete_) {
    takes_scaled_losses_ = takes_scaled_losses_ && has_grad_scaler_;
    update();
  } else {
    updater_->note_no_update();
  }
  return loss;
}

void OptimizerCore::flush() {
  require_no_capture();
  if (is_fully_sharded_) {
    adapter_->require_reduced();
  }
  if (awaits_step_ || has_fresh_gradients()) {
    count_plain_backward();
  }
  awaits_step_ = false;
  const auto clear = c10::make_scope_exit([this] { zero_grad(); });
  if (!is_cycle_complete_ && micro_batches_ == 0 && updater_->sync() == GradientSync::kLocal) {
    updater_->note_no_update();
    return;
  }
  // A cycle can be empty while other ranks still have batches, if theirs had the weight 0.
  // Returning then would tell the caller that all ranks have run out.
  for (bool goes_on = true; goes_on;) {
    if (!is_cycle_complete_) {
      prepare(0, /*flushes=*/true);
      end({});
      awaits_step_ = false;
    }
    if (takes_scaled_losses_) {
      require_one_scale(std::nullopt);
    }
    goes_on = accumulator_ && accumulator_->news().any_has_batches && weights_.gradients().empty();
    update();
  }
}

}  // namespace refleet::detail
