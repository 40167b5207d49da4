#include "train/update/local_sgd.h"

#include <algorithm>
#include <cmath>

namespace refleet::detail {
namespace {

constexpr std::int64_t kLongestPeriod = 16;

}  // namespace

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
  if (std::isnan(start_.loss) && std::isfinite(loss) && loss > 0 && lr > 0) {
    start_ = {.loss = loss, .lr = lr};
  }
  if (updates_ > begin_ && updates_ - averaged_at_ < period_) {
    return;
  }
  const Reducer::Numbers sums =
      reducer.handshake(Reducer::Purpose::kAverage, {start_.loss, start_.lr, loss, lr});
  average(weights, reducer);
  if (adapts_ && updates_ > begin_) {
    adapt(sums);
  }
}

/// Wang and Joshi's rule (AdaComm, 2019). Where it has no answer, the period stays.
void LocalSgd::adapt(const Reducer::Numbers& sums) {
  const auto [first_loss, first_lr, loss, lr] = sums;
  const double period = std::ceil(static_cast<double>(first_period_) *
                                  std::sqrt(first_lr * loss / (lr * first_loss)));
  if (!std::isnan(period) && std::isfinite(loss)) {
    const auto longest = static_cast<double>(std::max(kLongestPeriod, first_period_));
    period_ = static_cast<std::int64_t>(std::clamp(period, 1.0, longest));
  }
}

/// Sending the changes keeps a weight that no rank moved as it is, and suits half precision.
void LocalSgd::average(const Weights& weights, Reducer& reducer) {
  std::vector<at::Tensor> changes;
  changes.reserve(snapshots_.size());
  for (std::size_t index = 0; index < snapshots_.size(); ++index) {
    // Or a NaN would come back after the user has loaded sound weights.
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
    fields.real("localsgd.first_loss", start_.loss);
    fields.real("localsgd.first_lr", start_.lr);
  }
  for (std::size_t index = 0; index < snapshots_.size(); ++index) {
    fields.contents("localsgd.average." + weights.all()[index].name, snapshots_[index]);
  }
}

}  // namespace refleet::detail
