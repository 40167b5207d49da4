#include "train/update/updater.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <stdexcept>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/update/clip.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kMostHopelessUpdates = 10;

}  // namespace

c10::ScalarType amp_dtype(const AmpConfigs& configs) {
  return configs.use_pure_bf16 ? at::kBFloat16 : static_cast<c10::ScalarType>(configs.dtype);
}

bool scales_loss(const DistributedStrategy& strategy) {
  const AmpConfigs& configs = strategy.amp_configs;
  return strategy.amp && amp_dtype(configs) == at::kHalf &&
         (configs.use_dynamic_loss_scaling || configs.init_loss_scaling != 1);
}

Updater::Updater(const DistributedStrategy& strategy, std::optional<double> max_grad_norm,
                 OptimizerAdapter& adapter, const Weights& weights, Reducer& reducer,
                 c10::Device device)
    : adapter_(adapter),
      weights_(weights),
      reducer_(reducer),
      max_grad_norm_(max_grad_norm),
      sends_half_(strategy.fp16_allreduce) {
  if (scales_loss(strategy)) {
    const c10::NoGradGuard no_grad;
    scaler_.emplace(strategy.amp_configs, device);
    statistics_.emplace().remember(adapter.buffers());
  }
  if (strategy.lars || strategy.lamb) {
    layerwise_.emplace(strategy);
  }
  if (strategy.dgc) {
    dgc_.emplace(strategy.dgc_configs);
  }
  if (strategy.localsgd || strategy.adaptive_localsgd) {
    local_sgd_.emplace(strategy);
  }
}

Sharing Updater::sharing() const {
  if (reducer_.size() == 1 || local_sgd_) {
    return Sharing::kAlone;
  }
  return dgc_ && dgc_->compresses_at(stats_.updates) ? Sharing::kWeighed : Sharing::kReduced;
}

OptimizerStats Updater::stats() const {
  OptimizerStats stats = stats_;
  stats.loss_scale = scaler_ ? scaler_->scale() : 1;
  stats.grad_norm = norm_.defined() ? std::optional(norm_.item<double>()) : std::nullopt;
  stats.bytes_sent = reducer_.bytes_sent();
  return stats;
}

void Updater::admit_weights() {
  if (local_sgd_) {
    local_sgd_->take_snapshots(weights_);
  }
}

std::vector<at::Tensor> Updater::gradients() const {
  std::vector<at::Tensor> found;
  for (const Weight& weight : weights_.all()) {
    if (weight.parameter.grad().defined()) {
      found.push_back(weight.parameter.grad());
    }
  }
  return found;
}

bool Updater::is_finite(std::size_t gradient_count) {
  if (sharing() == Sharing::kWeighed) {
    const auto count = static_cast<double>(gradient_count);
    const Reducer::Numbers sums =
        reducer_.handshake(Reducer::Purpose::kUpdate, {norm_.item<double>(), count, count * count});
    if (!reducer_.were_equal(sums[1], sums[2])) {
      throw std::runtime_error(
          "under dgc, gradients were cleared between backward and step on some ranks only; clear "
          "the same ones on all");
    }
    return std::isfinite(sums[0]);
  }
  const bool is_tested = scaler_ || dgc_ || (sends_half_ && !local_sgd_);
  return !is_tested || std::isfinite(norm_.item<double>());
}

void Updater::apply(const std::vector<ParameterGroup>& groups,
                    const std::vector<at::Tensor>& gradients) {
  const bool compresses = sharing() == Sharing::kWeighed;
  if (max_grad_norm_) {
    // Each rank's share of the mean is held to max_grad_norm / sqrt(ranks), as in DGC's paper.
    clip(gradients, norm_, *max_grad_norm_ * (compresses ? std::sqrt(reducer_.size()) : 1));
  }
  if (compresses) {
    adapter_.step_by([&] { dgc_->update(stats_.updates, groups, weights_, adapter_, reducer_); });
  } else if (layerwise_) {
    adapter_.step_by([&] { layerwise_->update(groups, weights_); });
  } else {
    adapter_.step({});
  }
  ++stats_.updates;
  stats_.updated = true;
}

void Updater::note_outcome(bool finite) {
  stats_.skipped_steps += finite ? 0 : 1;
  hopeless_ = finite || (scaler_ && scaler_->can_fall()) ? 0 : hopeless_ + 1;
  if (scaler_) {
    scaler_->note(finite);
    if (finite) {
      statistics_->remember(adapter_.buffers());
    } else {
      statistics_->repair(adapter_.buffers());
    }
  }
}

void Updater::update(const std::vector<ParameterGroup>& groups, double loss) {
  const c10::NoGradGuard no_grad;
  if (layerwise_) {
    layerwise_->require_usable(groups);
  }
  stats_.updated = false;
  const std::vector<at::Tensor> present = gradients();
  const MastersInPlace masters(weights_);
  if (!present.empty()) {
    norm_ = total_norm(present);
    const bool finite = is_finite(present.size());
    if (finite) {
      apply(groups, present);
    }
    note_outcome(finite);
  }
  reducer_.count_window();
  if (local_sgd_) {
    local_sgd_->after_update(weights_, reducer_, loss, groups.front().lr);
  }
  if (hopeless_ >= kMostHopelessUpdates) {
    throw std::runtime_error(format(
        "the gradients have not been finite for {} updates in a row, with no lower loss scale to "
        "try. Those updates were skipped. Look for a NaN in the data or the loss, lower the "
        "learning rate, or use bfloat16",
        hopeless_));
  }
}

void Updater::update_by(const OptimizerAdapter::Closure& closure) {
  stats_.updated = false;
  adapter_.step(closure);
  if (const std::vector<at::Tensor> present = gradients(); !present.empty()) {
    norm_ = total_norm(present);
  }
  reducer_.count_window();
  ++stats_.updates;
  stats_.updated = true;
}

void Updater::synchronize() {
  const c10::NoGradGuard no_grad;
  const MastersInPlace masters(weights_);
  if (local_sgd_) {
    local_sgd_->average(weights_, reducer_);
  } else {
    for (const Weight& weight : weights_.all()) {
      reducer_.broadcast(weight.parameter);
    }
  }
  for (const NamedTensor& parameter : adapter_.parameters()) {
    if (!parameter.tensor.requires_grad() && unusual_kind(parameter.tensor) == nullptr) {
      reducer_.broadcast(parameter.tensor);
    }
  }
  unify_buffers(adapter_.buffers(), reducer_);
}

void Updater::list_state(StateFields& fields) {
  fields.flag("updated", stats_.updated);
  fields.count("updates", stats_.updates);
  fields.count("skipped_steps", stats_.skipped_steps);
  fields.count("hopeless_updates", hopeless_);
  const auto norm = std::make_shared<at::Tensor>(norm_.defined() ? norm_.to(at::kDouble) : norm_);
  fields.tensor("grad_norm", *norm, [] { return at::empty({}, at::kDouble); });
  fields.after_loading([this, norm] { norm_ = *norm; });
  for (const Weight& weight : weights_.all()) {
    if (weight.master.defined()) {
      fields.contents("amp.master." + weight.name, weight.master);
    }
  }
  if (scaler_) {
    scaler_->list_state(fields);
    statistics_->list_state(fields);
  }
  if (layerwise_) {
    layerwise_->list_state(fields, weights_);
  }
  if (dgc_) {
    dgc_->list_state(fields, weights_);
  }
  if (local_sgd_) {
    local_sgd_->list_state(fields, weights_);
  }
}

}  // namespace refleet::detail
