#include "train/update/updater.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/functional.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <stdexcept>

#include "base/format.h"
#include "interop/tensor/storages.h"
#include "train/gradients/own_parts.h"
#include "train/gradients/sharded_gradient.h"
#include "train/strategy/composition.h"

namespace refleet::detail {
namespace {

/// In at least float32, and those of half-precision gradients last.
std::vector<at::Tensor> norms_of(const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> full;
  std::vector<at::Tensor> half;
  for (const at::Tensor& gradient : gradients) {
    (c10::isReducedFloatingType(gradient.scalar_type()) ? half : full)
        .push_back(gradient.is_sparse() ? gradient.coalesce()._values() : gradient);
  }
  const auto take = [](const std::vector<at::Tensor>& list, std::optional<c10::ScalarType> dtype) {
    if (std::ranges::any_of(list, is_sharded_gradient)) {
      // Its purpose keeps it from pairing with a norm that the user takes on only some ranks.
      return norms_over_shards(list, 2, dtype, Reducer::Purpose::kUpdate);
    }
    // A DTensor's _foreach_norm mistakes the dtype for a dimension.
    if (dtype && at::areAnyTensorSubclassLike(list)) {
      return c10::fmap(list, [&](const at::Tensor& gradient) {
        return at::linalg_vector_norm(gradient, 2, std::nullopt, /*keepdim=*/false, dtype);
      });
    }
    return at::_foreach_norm(list, 2, dtype);
  };
  std::vector<at::Tensor> norms = full.empty() ? full : take(full, std::nullopt);
  if (!half.empty()) {
    const std::vector<at::Tensor> more = take(half, at::kFloat);
    norms.insert(norms.end(), more.begin(), more.end());
  }
  return norms;
}

/// The norm of all gradients together. It is finite only if they all are.
at::Tensor total_norm(const std::vector<at::Tensor>& norms) {
  return at::linalg_vector_norm(at::stack(norms), 2);
}

/// As in torch's clip_grad_norm_. Undefined if it is known to be 1.
at::Tensor clipping_factor(const at::Tensor& norm, double max_norm) {
  constexpr double kEpsilon = 1e-6;
  const at::Tensor factor = norm.add(kEpsilon).reciprocal().mul(max_norm).clamp_max(1.0);
  // Only on the CPU can the factor be read without waiting for a device.
  return factor.is_cpu() && factor.item<double>() == 1 ? at::Tensor() : factor;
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
      sends_half_(strategy.fp16_allreduce),
      is_fully_sharded_(adapter.is_fully_sharded()),
      partial_(weights,
               {.step = [this](const std::vector<ParameterGroup>& groups) { step_own(groups); },
                .state_of = [this](const std::vector<int>& chosen) { return state_of(chosen); }}) {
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
  if (weights.owners().degree() > 1) {
    shards_.emplace(weights, reducer);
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

std::vector<std::vector<at::Tensor>> Updater::state_of(const std::vector<int>& chosen) const {
  std::vector<std::vector<at::Tensor>> states = adapter_.state_of(
      c10::fmap(chosen, [&](int index) { return weights_.all()[index].parameter; }));
  for (std::size_t at = 0; at < chosen.size() && (layerwise_ || dgc_); ++at) {
    const auto [velocity, residual] = dgc_ ? dgc_->state_of(chosen[at]) : DgcState();
    std::ranges::copy_if(
        layerwise_ ? layerwise_->state_of(chosen[at]) : std::vector{velocity, residual},
        std::back_inserter(states[at]), &at::Tensor::defined);
  }
  return states;
}

void Updater::on_new_weights() {
  if (layerwise_) {
    layerwise_->match_exclusions(weights_, adapter_);
  }
  if (local_sgd_) {
    local_sgd_->take_snapshots(weights_);
  }
  trim_state();
}

void Updater::trim_state() {
  if (shards_) {
    shards_->trim_state(adapter_);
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

void Updater::step_own(const std::vector<ParameterGroup>& groups) {
  const auto whole_norms = [this](const Norms& own) {
    return shards_ ? shards_->whole_norms(own) : own;
  };
  layerwise_ ? layerwise_->update(groups, weights_, whole_norms) : adapter_.step_without_hooks();
}

void Updater::step_by(const std::function<void()>& update) {
  adapter_.step_by([&] { shards_ ? shards_->update_and_exchange(update) : update(); });
}

void Updater::apply_whole(const std::vector<ParameterGroup>& groups, bool compresses) {
  const auto on_own_parts = [&](const std::function<void()>& step) {
    const OwnPartsInPlace own_parts(weights_);
    partial_.with_reserved_state(weights_.indices(), step);
    own_parts.require_same_shapes();
  };
  // Step hooks see the masters, unless those are only parts.
  if (shards_) {
    step_by([&] { on_own_parts([&] { step_own(groups); }); });
  } else if (compresses) {
    on_own_parts([&] {
      step_by([&] { dgc_->update(stats_.updates, groups, weights_, adapter_, reducer_); });
    });
  } else {
    on_own_parts([&] { layerwise_ ? step_by([&] { step_own(groups); }) : adapter_.step({}); });
  }
}

void Updater::apply(const std::vector<ParameterGroup>& groups,
                    const std::vector<at::Tensor>& gradients) {
  // The user may have loaded a state into the wrapped optimizer itself.
  trim_state();
  const bool compresses = sync() == GradientSync::kDeferred;
  // Each rank's share of the mean is held to max_grad_norm / sqrt(ranks), as in DGC's paper.
  const at::Tensor factor =
      max_grad_norm_
          ? clipping_factor(norm_, *max_grad_norm_ * (compresses ? std::sqrt(reducer_.size()) : 1))
          : at::Tensor();
  const bool is_whole = partial_.layout().is_whole && !partial_.has_begun();
  // A gradient on the host is best clipped once it has been fetched, unless a hook is to see it.
  const bool defers = !is_whole && factor.defined() && !adapter_.has_step_hooks();
  for (const at::Tensor& gradient : gradients) {
    if (factor.defined() && !(defers && gradient.has_storage() && is_on_host(gradient.storage()))) {
      gradient.mul_(factor);
    }
  }
  if (is_whole) {
    apply_whole(groups, compresses);
  } else {
    try {
      step_by([&] { partial_.update_in_groups(groups, defers ? factor : at::Tensor()); });
    } catch (...) {
      partial_.throw_if_begun();
      throw;
    }
    partial_.finish();
  }
  ++stats_.updates;
  stats_.updated = true;
}

void Updater::update_early(int weight, const std::vector<ParameterGroup>& groups,
                           StagedStorages& staged) {
  const c10::NoGradGuard no_grad;
  at::Tensor& gradient = weights_.all()[weight].parameter.mutable_grad();
  const auto drop = c10::make_scope_exit([&] { gradient.reset(); });
  if (!partial_.has_begun()) {
    early_norms_.clear();
    stats_.updated = false;
  }
  const bool is_half = c10::isReducedFloatingType(weights_.all()[weight].updated().scalar_type());
  early_norms_[{is_half, weight}] = norms_of({gradient}).front();
  partial_.update({weight}, groups, staged);
}

void Updater::update(const std::vector<ParameterGroup>& groups, double loss, bool has_grad_scaler) {
  const c10::NoGradGuard no_grad;
  if (layerwise_) {
    layerwise_->require_usable(groups);
  }
  stats_.updated = false;
  const std::vector<at::Tensor> present = weights_.gradients();
  if (!present.empty() || partial_.has_begun()) {
    std::vector<at::Tensor> norms = norms_of(present);
    for (const auto& [place, norm] : std::exchange(early_norms_, {})) {
      if (partial_.has_begun()) {
        norms.push_back(norm);
      }
    }
    norm_ = is_fully_sharded_ ? adapter_.whole(total_norm(norms)) : total_norm(norms);
    const bool finite = is_finite(present.size(), has_grad_scaler);
    if (finite) {
      apply(groups, present);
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
    const OwnPartsInPlace masters(weights_);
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
    norm_ = total_norm(norms_of(present));
  }
  reducer_.count_cycle();
  ++stats_.updates;
  stats_.updated = true;
}

void Updater::synchronize() {
  const c10::NoGradGuard no_grad;
  // A sharded master follows its weight at the next update.
  const OwnPartsInPlace masters(weights_, shards_ ? std::vector<int>() : weights_.indices());
  if (local_sgd_) {
    local_sgd_->average(weights_, reducer_);
  } else if (!is_fully_sharded_) {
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
  for (const int index : weights_.indices()) {
    if (const Weight& weight = weights_.all()[index];
        weight.master.defined() && weights_.owners().has_part(index)) {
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
  if (shards_ && is_for_one_shard(fields)) {
    shards_->list_state(fields);
  }
}

}  // namespace refleet::detail
