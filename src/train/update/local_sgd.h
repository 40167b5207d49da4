// LocalSGD: each rank updates its own weights, and the ranks average them once in each period.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/strategy.h>

#include <cmath>
#include <cstdint>
#include <vector>

#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

class LocalSgd {
 public:
  explicit LocalSgd(const DistributedStrategy& strategy);

  /// Records newly registered weights. Call while they are still equal on all ranks.
  void take_snapshots(const Weights& weights);
  /// Call once for each update, taken or skipped. Only the adaptive period uses `loss` and `lr`.
  void after_update(const Weights& weights, Reducer& reducer, double loss, double lr);
  /// Averages the weights and starts a new period. Call after a handshake.
  void average(const Weights& weights, Reducer& reducer);
  void list_state(StateFields& fields, const Weights& weights);

 private:
  void adapt(const Reducer::Numbers& sums);

  bool adapts_;
  bool sends_half_;
  std::int64_t first_period_;
  std::int64_t period_;
  std::int64_t begin_;
  std::int64_t updates_ = 0;
  std::int64_t averaged_at_ = 0;
  /// From the first update that had a positive loss and learning rate.
  double first_loss_ = NAN;
  double first_lr_ = NAN;
  /// By weight: its latest average.
  std::vector<at::Tensor> snapshots_;
};

}  // namespace refleet::detail
