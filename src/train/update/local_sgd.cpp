#include "train/update/local_sgd.h"

#include <algorithm>
#include <cmath>

namespace refleet::detail {

LocalSgd::LocalSgd(const DistributedStrategy& strategy)
    : adapts_(strategy.adaptive_localsgd),
      sends_half_(strategy.fp16_allreduce),
      first_period_(adapts_ ? strategy.adaptive_localsgd_configs.init_k_steps
                            : strategy.localsgd_configs.k_steps),
      period_(first_period_),
      begin_(adapts_ ? strategy.adaptive_localsgd_configs.begin_step
                     : strategy.localsgd_configs.begin_step) {}

void LocalSgd::take_snapshots(const Weights& weights) {
  while (snapshots_.size() < weights.all().size()) {
    const Weight& weight = weights.all()[snapshots_.size()];
    const at::Tensor& data = weight.updated();
    snapshots_.push_back(data.detach().to(c10::promoteTypes(data.scalar_type(), at::kFloat),
                                          /*non_blocking=*/false, /*copy=*/true));
  }
}

void LocalSgd::after_update(const Weights& weights, Reducer& reducer, double loss, double lr) {
  ++updates_;
  if (std::isnan(first_loss_) && std::isfinite(loss) && loss > 0 && lr > 0) {
    first_loss_ = loss;
    first_lr_ = lr;
  }
  if (updates_ > begin_ && updates_ - averaged_at_ < period_) {
    return;
  }
  const Reducer::Numbers sums =
      reducer.handshake(Reducer::Purpose::kAverage, {first_loss_, first_lr_, loss, lr});
  average(weights, reducer);
  if (adapts_ && updates_ > begin_) {
    adapt(sums);
  }
}

/// Wang and Joshi's rule (AdaComm, 2019). The period stays as it is if the rule gives NaN.
void LocalSgd::adapt(const Reducer::Numbers& sums) {
  constexpr std::int64_t kLongestPeriod = 16;
  const auto [first_loss, first_lr, loss, lr] = sums;
  const double period = std::ceil(static_cast<double>(first_period_) *
                                  std::sqrt(first_lr * loss / (lr * first_loss)));
  if (!std::isnan(period) && std::isfinite(loss)) {
    const auto longest = static_cast<double>(std::max(kLongestPeriod, first_period_));
    period_ = static_cast<std::int64_t>(std::clamp(period, 1.0, longest));
  }
}

/// Sends changes, not weights: they suit half precision, and an unchanged weight stays exact.
void LocalSgd::average(const Weights& weights, Reducer& reducer) {
  std::vector<at::Tensor> changes;
  changes.reserve(snapshots_.size());
  for (std::size_t index = 0; index < snapshots_.size(); ++index) {
    // A NaN in the snapshot would otherwise return after the user has loaded good weights.
    snapshots_[index].nan_to_num_(0, 0, 0);
    changes.push_back(snapshots_[index].sub(weights.all()[index].parameter));
  }
  reducer.sum(changes, sends_half_);
  for (std::size_t index = 0; index < snapshots_.size(); ++index) {
    const at::Tensor& parameter = weights.all()[index].parameter;
    parameter.copy_(snapshots_[index].sub_(changes[index].div_(reducer.size())));
    snapshots_[index].copy_(parameter);
  }
  averaged_at_ = updates_;
}

void LocalSgd::list_state(StateFields& fields, const Weights& weights) {
  fields.count("localsgd.updates", updates_);
  fields.count("localsgd.averaged_at", averaged_at_);
  if (adapts_) {
    fields.count("localsgd.period", period_);
    fields.real("localsgd.first_loss", first_loss_);
    fields.real("localsgd.first_lr", first_lr_);
  }
  for (std::size_t index = 0; index < snapshots_.size(); ++index) {
    fields.contents("localsgd.average." + weights.all()[index].name, snapshots_[index]);
  }
}

}  // namespace refleet::detail
