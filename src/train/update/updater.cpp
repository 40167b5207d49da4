#include "train/update/updater.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <stdexcept>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/strategy/composition.h"

namespace refleet::detail {
namespace {

/// The norm of all gradients together, in at least float32. It is finite only if they all are.
at::Tensor total_norm(const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> full;
  std::vector<at::Tensor> half;
  for (const at::Tensor& gradient : gradients) {
    (c10::isReducedFloatingType(gradient.scalar_type()) ? half : full)
        .push_back(gradient.is_sparse() ? gradient.coalesce()._values() : gradient);
  }
  std::vector<at::Tensor> norms = full.empty() ? full : at::_foreach_norm(full, 2);
  if (!half.empty()) {
    const std::vector<at::Tensor> more = at::_foreach_norm(half, 2, at::kFloat);
    norms.insert(norms.end(), more.begin(), more.end());
  }
  return at::linalg_vector_norm(at::stack(norms), 2);
}

/// As torch's clip_grad_norm_.
void clip_by_norm(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
                  double max_norm) {
  constexpr double kEpsilon = 1e-6;
  const at::Tensor factor = norm.add(kEpsilon).reciprocal().mul(max_norm).clamp_max(1.0);
  // Only on the CPU can the factor be read without waiting for a device.
  if (factor.is_cpu() && factor.item<double>() == 1) {
    return;
  }
  for (const at::Tensor& gradient : gradients) {
    gradient.mul_(factor);
  }
}

/// Floating-point buffers of 16 bits or more become their mean over the ranks. The others take the
/// values of rank 0.
void unify_buffers(const std::vector<NamedTensor>& buffers, Reducer& reducer) {
  // Average the offsets from rank 0's values, so that equal buffers keep every bit.
  std::vector<at::Tensor> averaged;
  std::vector<at::Tensor> offsets;
  for (const NamedTensor& buffer : buffers) {
    if (unusual_kind(buffer.tensor) != nullptr) {
      continue;
    }
    const bool is_averaged = buffer.tensor.is_floating_point() && buffer.tensor.itemsize() > 1;
    const at::Tensor own = is_averaged ? buffer.tensor.clone() : at::Tensor();
    reducer.broadcast(buffer.tensor);
    if (is_averaged) {
      averaged.push_back(buffer.tensor);
      offsets.push_back(own.sub(buffer.tensor).masked_fill_(own.eq(buffer.tensor), 0));
    }
  }
  reducer.sum(offsets);
  for (std::size_t index = 0; index < averaged.size(); ++index) {
    if (offsets[index].any().item<bool>()) {
      averaged[index].add_(offsets[index], 1.0 / reducer.size());
    }
  }
}

}  // namespace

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
    scaler_.emplace(strategy.amp_configs, device, adapter.buffers());
  }
  if (strategy.lars || strategy.lamb) {
    layerwise_.emplace(strategy);
  }
  if (strategy.dgc) {
    dgc_.emplace(strategy.dgc_configs);
  }
  if (uses_local_sgd(strategy)) {
    local_sgd_.emplace(strategy);
  }
}

GradientSync Updater::sync() const {
  if (reducer_.size() == 1 || local_sgd_) {
    return GradientSync::kLocal;
  }
  return dgc_ && dgc_->compresses_at(stats_.updates) ? GradientSync::kDeferred
                                                     : GradientSync::kAllReduce;
}

OptimizerStats Updater::stats() const {
  OptimizerStats stats = stats_;
  stats.loss_scale = scaler_ ? scaler_->scale() : 1;
  stats.grad_norm = norm_.defined() ? std::optional(norm_.item<double>()) : std::nullopt;
  stats.bytes_sent = reducer_.bytes_sent();
  return stats;
}

void Updater::on_new_weights() {
  if (layerwise_) {
    layerwise_->match_exclusions(weights_, adapter_);
  }
  if (local_sgd_) {
    local_sgd_->take_snapshots(weights_);
  }
}

bool Updater::is_finite(std::size_t gradient_count, bool has_grad_scaler) {
  if (sync() == GradientSync::kDeferred) {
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
  const bool is_tested = has_grad_scaler || scaler_ || dgc_ || (sends_half_ && !local_sgd_);
  return !is_tested || std::isfinite(norm_.item<double>());
}

void Updater::apply(const std::vector<ParameterGroup>& groups,
                    const std::vector<at::Tensor>& gradients) {
  const bool compresses = sync() == GradientSync::kDeferred;
  if (max_grad_norm_) {
    // Each rank's share of the mean is held to max_grad_norm / sqrt(ranks), as in DGC's paper.
    clip_by_norm(gradients, norm_, *max_grad_norm_ * (compresses ? std::sqrt(reducer_.size()) : 1));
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

void Updater::update(const std::vector<ParameterGroup>& groups, double loss, bool has_grad_scaler) {
  const c10::NoGradGuard no_grad;
  if (layerwise_) {
    layerwise_->require_usable(groups);
  }
  stats_.updated = false;
  const std::vector<at::Tensor> present = weights_.gradients();
  const MastersInPlace masters(weights_);
  if (!present.empty()) {
    norm_ = total_norm(present);
    const bool finite = is_finite(present.size(), has_grad_scaler);
    if (finite) {
      apply(groups, present);
      masters.require_same_shapes();
    }
    stats_.skipped_steps += finite ? 0 : 1;
    const bool may_recover = has_grad_scaler || (scaler_ && scaler_->can_decrease());
    skips_in_a_row_ = finite || may_recover ? 0 : skips_in_a_row_ + 1;
    if (scaler_) {
      scaler_->update(finite, adapter_.buffers());
    }
  }
  reducer_.count_cycle();
  if (local_sgd_) {
    local_sgd_->after_update(weights_, reducer_, loss, groups.front().lr);
  }
  constexpr std::int64_t kMostSkipsInARow = 10;
  if (skips_in_a_row_ >= kMostSkipsInARow) {
    throw std::runtime_error(format(
        "the gradients have not been finite for {} updates in a row, with no lower loss scale to "
        "try. Those updates were skipped. Look for a NaN in the data or the loss, lower the "
        "learning rate, or use bfloat16",
        skips_in_a_row_));
  }
}

void Updater::update_by(const OptimizerAdapter::Closure& closure) {
  stats_.updated = false;
  adapter_.step(closure);
  if (const std::vector<at::Tensor> present = weights_.gradients(); !present.empty()) {
    norm_ = total_norm(present);
  }
  reducer_.count_cycle();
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
  fields.count("hopeless_updates", skips_in_a_row_);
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
