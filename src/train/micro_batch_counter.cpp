// The part of OptimizerCore that counts micro-batches into accumulation cycles.
#include <c10/util/hash.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "train/optimizer_core.h"

namespace refleet::detail {
namespace {

double hash_of_rates(const std::vector<ParameterGroup>& groups) {
  std::size_t hash = 0;
  for (const ParameterGroup& group : groups) {
    hash = c10::hash_combine(hash, std::hash<double>()(group.lr));
  }
  return Reducer::comparable(hash);
}

}  // namespace

bool OptimizerCore::has_gradients() const {
  return std::ranges::any_of(adapter_->groups(), [](const ParameterGroup& group) {
    return std::ranges::any_of(
        group.parameters, [](const at::Tensor& parameter) { return parameter.grad().defined(); });
  });
}

void OptimizerCore::mark_gradients_stale() {
  stale_.clear();
  for (const at::Tensor& gradient : weights_.gradients()) {
    stale_.push_back({.tensor = decltype(StaleGradient::tensor)(gradient.getIntrusivePtr()),
                      .version = gradient._version()});
  }
}

/// Whether a backward has written to `.grad` since the last update. Zeroing does not count.
bool OptimizerCore::has_fresh_gradients() const {
  return std::ranges::any_of(weights_.gradients(), [this](const at::Tensor& gradient) {
    const auto is_same = [&](const StaleGradient& stale) {
      return stale.tensor._unsafe_get_target() == gradient.unsafeGetTensorImpl() &&
             stale.version == gradient._version();
    };
    if (std::ranges::any_of(stale_, is_same)) {
      return false;
    }
    return is_sharded_gradient(gradient) ||
           (is_fully_sharded_ ? adapter_->whole(gradient.any()) : gradient.any()).item<bool>();
  });
}

void OptimizerCore::begin(double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw std::invalid_argument(
        format("a micro-batch's weight is {}; it must be finite, and not negative", weight));
  }
  const int length = cycle_length(composition_.strategy);
  const bool follows_result = is_cycle_complete_ && has_gradients();
  if (follows_result && (length > 1 || weight != 1 || batch_.weight != 1)) {
    throw std::runtime_error(format(
        "this update has all {} of its micro-batches; call step() before the next backward, or "
        "raise gradient_merge_configs.k_steps",
        length));
  }
  prepare(weight, /*flushes=*/false);
}

void OptimizerCore::prepare(double weight, bool flushes) {
  require_no_capture();
  end_plain_backward();
  if (is_fully_sharded_) {
    adapter_->wait_for_reduction();
  }
  groups_ = checked_groups();
  register_new_parameters(groups_);
  bypasses_accumulator_ = false;
  batch_ = {.weight = weight,
            .is_last = flushes || micro_batches_ + 1 == cycle_length(composition_.strategy),
            .sync = updater_->sync(),
            .loss_scale = updater_->scaler() ? updater_->scaler()->scale() : 1,
            .follows_result = is_cycle_complete_,
            .lr_hash = hash_of_rates(groups_),
            .flushes = flushes,
            .has_grad_scaler = has_grad_scaler_};
  if (accumulator_) {
    accumulator_->prepare(batch_);
    if (job_.expired()) {
      accumulator_->allocate();
    }
  }
}

void OptimizerCore::end(const at::Tensor& loss) {
  if (accumulator_ && !bypasses_accumulator_) {
    try {
      if (is_fully_sharded_) {
        adapter_->wait_for_reduction();
      }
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
    const at::Tensor weighted = loss.detach().to(at::kFloat).sum().mul(batch_.weight);
    total_loss_ = total_loss_.defined() ? total_loss_.add(weighted) : weighted;
  }
  loss_weight_ += batch_.weight;
  micro_batches_ = batch_.is_last ? 0 : micro_batches_ + 1;
  is_cycle_complete_ = batch_.is_last;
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
  // The other ranks have not seen the failure, so keep counting in step with them.
  if (reducer_.size() > 1 && !batch_.is_last && !accumulator_->is_sharded()) {
    micro_batches_ = earlier + 1;
  }
  is_cycle_complete_ = false;
  if (dropped && earlier > 0) {
    adapter_->warn("a backward has failed, so this update's earlier micro-batches were dropped");
  }
}

void OptimizerCore::end_plain_backward() {
  if (accumulator_) {
    accumulator_->end_plain_backward();
  }
}

void OptimizerCore::after_plain_backward() {
  end_plain_backward();
  // A weight that has just been unfrozen had no hook, and clipping must not see its local gradient.
  if (micro_batches_ == 0 && !weights_.new_parameters(adapter_->groups(), *adapter_).empty()) {
    register_new_parameters(checked_groups());
    accumulator_->reduce_plain_gradients();
  }
}

void OptimizerCore::note_plain_backward(bool reduces) {
  // The hooks last from our own backward() to step(), and notice any other backward themselves.
  if (is_in_backward_ || hooks_ || composition_.strategy.gradient_merge) {
    return;
  }
  if (is_cycle_complete_ && !shard_ranks_ &&
      composition_.strategy.gradient_scale_configs.scale_strategy != "avg") {
    throw std::runtime_error(
        "the gradients have been summed over the ranks already, and another backward has added to "
        "them. Run all but an update's last backward inside no_sync()");
  }
  awaits_step_ = false;
  if (reduces) {
    count_plain_backward();
  }
}

/// Counts what the user's own loss.backward() left in `.grad` as a micro-batch.
void OptimizerCore::count_plain_backward() {
  end_plain_backward();
  if (hooks_ && std::exchange(hooks_, nullptr)->saw_stray_gradient()) {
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
  // FSDP2 keeps a micro-batch's gradients to itself if it was told not to reduce them.
  begin(has_gradients() || is_fully_sharded_ ? 1 : 0);
  end({});
}

}  // namespace refleet::detail
