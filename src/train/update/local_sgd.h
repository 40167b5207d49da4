// LocalSGD: ranks update by themselves, and average their weights from time to time.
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

  /// For weights that have joined, while they are still equal on all ranks.
  void take_snapshots(const Weights& weights);
  /// Once for each update, taken or skipped. Only the adaptive period reads `loss` and `lr`.
  void after_update(const Weights& weights, Reducer& reducer, double loss, double lr);
  /// Starts a new period. The ranks have met.
  void average(const Weights& weights, Reducer& reducer);
  void list_state(StateFields& fields, const Weights& weights);

 private:
  struct Progress {
    double loss = 0;
    double lr = 0;
  };

  void adapt(const Reducer::Numbers& sums);

  bool adapts_;
  bool sends_half_;
  std::int64_t first_period_;
  std::int64_t period_;
  std::int64_t begin_;
  std::int64_t updates_ = 0;
  std::int64_t averaged_at_ = 0;
  /// At the first update that had a positive loss and rate.
  Progress start_{.loss = NAN, .lr = NAN};
  /// By weight: its latest average.
  std::vector<at::Tensor> snapshots_;
};

}  // namespace refleet::detail
