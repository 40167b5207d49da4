#include "train/optimizer_core.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/interruption.h"
#include "eager_budget/budget_core.h"
#include "interop/dispatch/dispatch_mode.h"
#include "recompute/region_settings.h"
#include "train/start_up.h"

namespace refleet::detail {
namespace {

constexpr double kMebibyte = 1 << 20;

c10::Device device_of(const std::vector<ParameterGroup>& groups) {
  for (const ParameterGroup& group : groups) {
    if (!group.parameters.empty()) {
      return group.parameters.front().device();
    }
  }
  throw std::invalid_argument("the optimizer has no parameters");
}

std::optional<c10::ScalarType> weight_dtype(const DistributedStrategy& strategy) {
  const AmpConfigs& amp = strategy.amp_configs;
  const bool is_pure = strategy.amp && (amp.use_pure_fp16 || amp.use_pure_bf16);
  return is_pure ? std::optional(amp_dtype(amp)) : std::nullopt;
}

bool needs_window(const DistributedStrategy& strategy, int ranks) {
  const bool is_local = ranks == 1 || strategy.localsgd || strategy.adaptive_localsgd;
  return !is_local || strategy.gradient_merge || scales_loss(strategy) || weight_dtype(strategy);
}

AccumulatorSettings window_settings(const DistributedStrategy& strategy) {
  const auto bytes = [&](double mebibytes) {
    constexpr double kMost = 0x1p40;
    return strategy.fuse_all_reduce_ops
               ? static_cast<std::int64_t>(std::min(mebibytes, kMost) * kMebibyte)
               : 0;
  };
  return {
      .bucket_sizes = {.bytes = bytes(strategy.fuse_grad_size_in_MB),
                       .last_bytes = bytes(strategy.last_comm_group_size_MB)},
      .merges = strategy.gradient_merge,
      .averages_micro_batches = !strategy.gradient_merge || strategy.gradient_merge_configs.avg,
      .averages_ranks = strategy.gradient_scale_configs.scale_strategy == "avg",
      .sends_half = strategy.fp16_allreduce && !strategy.localsgd && !strategy.adaptive_localsgd};
}

void require_no_capture() {
  if (DispatchMode::is_capturing()) {
    throw std::invalid_argument(
        "cannot compile the step: its loss function uses the optimizer. Only return the loss, and "
        "give the optimizer to compile as `optimizer`.");
  }
}

double mark_of_rates(const std::vector<ParameterGroup>& groups) {
  constexpr std::size_t kMarks = 1'048'573;
  std::size_t mark = 0;
  for (const ParameterGroup& group : groups) {
    mark = c10::hash_combine(mark, std::hash<double>()(group.lr));
  }
  return static_cast<double>(mark % kMarks);
}

}  // namespace

OptimizerCore::OptimizerCore(std::shared_ptr<OptimizerAdapter> adapter,
                             const DistributedStrategy& strategy, const Group& group,
                             std::optional<double> max_grad_norm)
    : adapter_(std::move(adapter)),
      max_grad_norm_(max_grad_norm),
      device_(device_of(adapter_->groups())),
      reducer_(group, device_),
      regions_at_set_up_(regions_run()) {
  // First, so that whatever is refused below is refused on every rank.
  reducer_.require_same(describe_set_up(strategy, max_grad_norm, *adapter_, adapter_->groups()));
  composition_ = compose(strategy, reducer_.size());
  const DistributedStrategy& active = composition_.strategy;
  const std::vector<ParameterGroup> groups = checked_groups();
  if (active.lars || active.lamb) {
    LayerwiseRule(active).require_usable(groups);
  }
  if (active.amp) {
    cast_lists_ =
        make_cast_lists(active.amp_configs.custom_white_list, active.amp_configs.custom_black_list);
  }
  if (const Budget& budget = active.recompute_configs.memory_budget;
      active.recompute && rule_of(budget).kind != BudgetRule::Kind::kNone) {
    budget_ = std::make_shared<BudgetCore>(budget);
  }
  const std::vector<NamedTensor> new_parameters = weights_.new_parameters(groups, *adapter_);
  require_usable(new_parameters);
  warn_of_idle_settings();

  start_up_program_ = run_start_up(shared_tensors(*adapter_, groups), reducer_);
  updater_.emplace(active, max_grad_norm, *adapter_, weights_, reducer_, device_);
  admit(new_parameters);
  if (const auto half = weight_dtype(active)) {
    for (const NamedTensor& parameter : adapter_->parameters()) {
      // A trainable one that is not ours needs its precision for another optimizer.
      if (!parameter.tensor.requires_grad()) {
        cast_to_half(parameter, *half);
      }
    }
  }
}

std::vector<ParameterGroup> OptimizerCore::checked_groups() {
  std::vector<ParameterGroup> groups = adapter_->groups();
  require_suitable(composition_, max_grad_norm_, *adapter_, groups);
  return groups;
}

void OptimizerCore::require_usable(const std::vector<NamedTensor>& new_parameters) const {
  const DistributedStrategy& strategy = composition_.strategy;
  for (const auto& [name, tensor, in_norm] : new_parameters) {
    if (tensor.device() != device_) {
      throw std::invalid_argument(format(
          "the parameter '{}' is on {}, and the first on {}; use one optimizer for each device",
          name, tensor.device().str(), device_.str()));
    }
    const char* kind = unusual_kind(tensor);
    if (kind != nullptr && (reducer_.size() > 1 || needs_window(strategy, 1))) {
      throw std::invalid_argument(format(
          "the parameter '{}' is a {} tensor, whose gradients cannot be merged or reduced; use a "
          "plain dense one",
          name, kind));
    }
    if (tensor.scalar_type() == at::kHalf && scales_loss(strategy) && !weight_dtype(strategy)) {
      throw std::invalid_argument(
          format("the parameter '{}' is float16, in which unscaled gradients underflow; keep "
                 "it in float32, or set amp_configs.use_pure_fp16",
                 name));
    }
  }
}

void OptimizerCore::admit(const std::vector<NamedTensor>& new_parameters) {
  const DistributedStrategy& strategy = composition_.strategy;
  weights_.add(new_parameters, weight_dtype(strategy));
  updater_->admit_weights();
  if (needs_window(strategy, reducer_.size())) {
    accumulator_ =
        std::make_unique<GradientAccumulator>(weights_, reducer_, window_settings(strategy));
  }
}

void OptimizerCore::warn_of_idle_settings() const {
  for (const auto& [name, reason] : composition_.inactive) {
    adapter_->warn(format("{} is inactive: {}", name, reason));
  }
  const DistributedStrategy& strategy = composition_.strategy;
  if (strategy.lars || strategy.lamb) {
    for (const std::string& part :
         LayerwiseRule(strategy).idle_exclusions(adapter_->parameters())) {
      adapter_->warn(
          format("exclude_from_weight_decay has '{}', which is in no parameter's name", part));
    }
  }
}

std::shared_ptr<void> OptimizerCore::enter_forward(BudgetCore* budget) {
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

bool OptimizerCore::has_gradients() const {
  return std::ranges::any_of(adapter_->groups(), [](const ParameterGroup& group) {
    return std::ranges::any_of(
        group.parameters, [](const at::Tensor& parameter) { return parameter.grad().defined(); });
  });
}

void OptimizerCore::synchronize() {
  if (reducer_.size() > 1) {
    reducer_.handshake(Reducer::Purpose::kSynchronize);
    reducer_.require_same(describe_tensors(shared_tensors(*adapter_, adapter_->groups())));
    updater_->synchronize();
  }
}

void OptimizerCore::zero_grad() const {
  for (const Weight& weight : weights_.all()) {
    weight.parameter.mutable_grad().reset();
  }
}

void OptimizerCore::begin(double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw std::invalid_argument(
        format("a micro-batch's weight is {}; it must be finite, and not negative", weight));
  }
  const DistributedStrategy& strategy = composition_.strategy;
  const int length = strategy.gradient_merge ? strategy.gradient_merge_configs.k_steps : 1;
  const bool follows_result = is_closed_ && has_gradients();
  if (follows_result && (length > 1 || weight != 1 || batch_.weight != 1)) {
    throw std::runtime_error(format(
        "this update has all {} of its micro-batches; call step() before the next backward, or "
        "raise gradient_merge_configs.k_steps",
        length));
  }
  prepare(weight, /*closes=*/micro_batches_ + 1 == length);
}

void OptimizerCore::note_new_group() {
  // Between backward and step a newcomer's gradient would be unreduced, which update() refuses.
  if (!awaits_step_ || !is_closed_) {
    admit_newcomers(checked_groups());
  }
}

void OptimizerCore::admit_newcomers(const std::vector<ParameterGroup>& groups) {
  hooks_.reset();
  if (const auto new_parameters = weights_.new_parameters(groups, *adapter_);
      !new_parameters.empty()) {
    if (micro_batches_ > 0) {
      throw std::runtime_error(
          format("the parameter '{}' became trainable in the middle of a window of "
                 "micro-batches; call flush() before you add or unfreeze parameters",
                 new_parameters.front().name));
    }
    reducer_.require_same(describe_tensors(new_parameters));
    require_usable(new_parameters);
    start_up_program_ += run_start_up(new_parameters, reducer_);
    admit(new_parameters);
  }
}

void OptimizerCore::prepare(double weight, bool closes) {
  require_no_capture();
  const std::vector<ParameterGroup> groups = checked_groups();
  admit_newcomers(groups);
  batch_ = {.weight = weight,
            .closes = closes,
            .sharing = updater_->sharing(),
            .loss_scale = updater_->scaler() ? updater_->scaler()->scale() : 1,
            .follows_result = is_closed_,
            .rates_mark = mark_of_rates(groups)};
  if (accumulator_) {
    accumulator_->prepare(batch_);
  }
}

void OptimizerCore::end(const at::Tensor& loss) {
  if (accumulator_) {
    try {
      accumulator_->finish();
    } catch (...) {
      fail();
      throw;
    }
  } else if (batch_.weight == 0) {
    zero_grad();
  }
  if (micro_batches_ == 0) {
    loss_weight_ = 0;
    total_loss_.reset();
  }
  if (composition_.strategy.adaptive_localsgd && batch_.weight > 0) {
    const at::Tensor share = loss.detach().to(at::kFloat).sum().mul(batch_.weight);
    total_loss_ = total_loss_.defined() ? total_loss_.add(share) : share;
  }
  loss_weight_ += batch_.weight;
  micro_batches_ = batch_.closes ? 0 : micro_batches_ + 1;
  is_closed_ = batch_.closes;
  awaits_step_ = true;
}

void OptimizerCore::fail() {
  hooks_.reset();
  if (!accumulator_ || !accumulator_->is_open()) {
    return;
  }
  const bool dropped = accumulator_->abandon();
  const std::int64_t earlier = micro_batches_;
  if (dropped || earlier == 0) {
    micro_batches_ = 0;
    loss_weight_ = 0;
    total_loss_.reset();
  }
  // The other ranks know nothing of it, and will end the window where they would have.
  if (reducer_.size() > 1 && !batch_.closes) {
    micro_batches_ = earlier + 1;
  }
  is_closed_ = false;
  if (dropped && earlier > 0) {
    adapter_->warn("a backward has failed, so this update's earlier micro-batches were dropped");
  }
}

void OptimizerCore::backward(const at::Tensor& loss, double weight, const Backward& run) {
  require_eager_recompute();
  backward(loss, weight, run, budget_.get());
}

void OptimizerCore::backward(const at::Tensor& loss, double weight, const Backward& run,
                             BudgetCore* budget) {
  if (!loss.defined() || loss.numel() != 1 || !loss.requires_grad()) {
    throw std::invalid_argument(
        "the loss must be a scalar that requires a gradient; reduce it with mean() or sum(), and "
        "compute it outside no_grad");
  }
  begin(weight);
  const at::Tensor scaled = updater_->scaler() ? updater_->scaler()->scaled(loss) : loss;
  try {
    if (accumulator_) {
      accumulator_->open();
      hooks_ =
          std::make_unique<GradientHooks>(weights_, *accumulator_, scaled, met_nested_backward_);
    }
    if (budget != nullptr) {
      budget->run(*adapter_, [&] { run(scaled); });
    } else {
      run(scaled);
    }
  } catch (...) {
    zero_grad();
    fail();
    throw;
  }
  if (hooks_) {
    hooks_->end_backward();
    met_nested_backward_ = hooks_->met_nesting();
  }
  end(loss);
}

/// Counts what the user's own loss.backward() left in `.grad` as a micro-batch.
void OptimizerCore::take_plain_backward() {
  if (hooks_ && std::exchange(hooks_, nullptr)->met_stray_gradient()) {
    zero_grad();
    throw std::runtime_error(
        "another backward added to the gradients between the optimizer's backward() and step(), "
        "and was neither scaled nor reduced. They were dropped. Pass every loss to the optimizer");
  }
  if (awaits_step_) {
    return;
  }
  const DistributedStrategy& strategy = composition_.strategy;
  if (has_gradients() && (scales_loss(strategy) || strategy.adaptive_localsgd || budget_)) {
    throw std::runtime_error(
        format("{} needs the loss; call the optimizer's backward(loss) in place of loss.backward()",
               strategy.adaptive_localsgd ? "adaptive_localsgd"
               : budget_                  ? "the memory budget"
                                          : "amp's loss scaling"));
  }
  require_eager_recompute();
  begin(has_gradients() ? 1 : 0);
  end({});
}

void OptimizerCore::update() {
  hold_interruptions(true);
  const std::vector<ParameterGroup> groups = checked_groups();
  if (const auto new_parameters = weights_.new_parameters(groups, *adapter_); accumulator_) {
    for (const NamedTensor& newcomer : new_parameters) {
      if (newcomer.tensor.grad().defined()) {
        throw std::runtime_error(format(
            "the parameter '{}' joined the optimizer between backward and step; add it earlier",
            newcomer.name));
      }
    }
  }
  is_closed_ = false;
  const auto note_spent = c10::make_scope_exit([this] { stale_ = StaleGradients(weights_); });
  updater_->update(groups, total_loss_.defined() ? total_loss_.item<double>() / loss_weight_ : NAN);
}

at::Tensor OptimizerCore::step(const OptimizerAdapter::Closure& closure) {
  require_no_capture();
  if (adapter_->kind() == OptimizerAdapter::Kind::kLbfgs) {
    const auto note_spent = c10::make_scope_exit([this] { stale_ = StaleGradients(weights_); });
    return step_lbfgs(closure);
  }
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode recording(true);
    loss = closure();
  }
  take_plain_backward();
  awaits_step_ = false;
  if (is_closed_) {
    update();
  } else {
    updater_->note_no_update();
  }
  return loss;
}

/// Every rank must see the same loss as well, to take the same path.
at::Tensor OptimizerCore::step_lbfgs(const OptimizerAdapter::Closure& closure) {
  if (!closure) {
    throw std::invalid_argument(
        format("{} evaluates the loss itself; call step() with a closure that computes it and "
               "its gradients",
               adapter_->optimizer_name()));
  }
  const bool averages = composition_.strategy.gradient_scale_configs.scale_strategy == "avg";
  at::Tensor first;
  updater_->update_by([&] {
    const at::Tensor own = closure();
    take_plain_backward();
    awaits_step_ = is_closed_ = false;
    const double weighed = batch_.weight > 0 ? batch_.weight * own.item<double>() : 0;
    const Reducer::Numbers sums =
        reducer_.handshake(Reducer::Purpose::kUpdate, {weighed, batch_.weight});
    const at::Tensor loss =
        own.detach().clone().fill_(sums[0] / sums[1] * (averages ? 1 : reducer_.size()));
    first = first.defined() ? first : loss;
    return loss;
  });
  return first;
}

void OptimizerCore::flush() {
  require_no_capture();
  if (awaits_step_ || stale_.has_others(weights_)) {
    take_plain_backward();
  }
  awaits_step_ = false;
  const auto clear = c10::make_scope_exit([this] { zero_grad(); });
  if (!is_closed_) {
    if (micro_batches_ == 0 && updater_->sharing() == Sharing::kAlone) {
      updater_->note_no_update();
      return;
    }
    prepare(0, /*closes=*/true);
    end({});
    awaits_step_ = false;
  }
  update();
}

}  // namespace refleet::detail
