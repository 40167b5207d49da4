// From a window's finished gradients to new weights.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/stats.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "train/gradients/gradient_accumulator.h"
#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"
#include "train/update/buffers.h"
#include "train/update/dgc.h"
#include "train/update/layerwise_rule.h"
#include "train/update/local_sgd.h"
#include "train/update/loss_scaler.h"

namespace refleet::detail {

/// The half-precision type that amp computes in, and whether its loss is scaled.
c10::ScalarType amp_dtype(const AmpConfigs& configs);
bool scales_loss(const DistributedStrategy& strategy);

class Updater {
 public:
  /// Every switch that is on in `strategy` is in force.
  Updater(const DistributedStrategy& strategy, std::optional<double> max_grad_norm,
          OptimizerAdapter& adapter, const Weights& weights, Reducer& reducer, c10::Device device);

  /// What the next update needs of its window.
  [[nodiscard]] Sharing sharing() const;
  [[nodiscard]] const std::optional<LossScaler>& scaler() const { return scaler_; }
  [[nodiscard]] OptimizerStats stats() const;
  [[nodiscard]] bool has_updated() const { return stats_.updated; }

  /// Call it whenever weights have joined.
  void admit_weights();
  /// Tests, clips and applies `.grad`. `loss` is the window's mean on this rank.
  void update(const std::vector<ParameterGroup>& groups, double loss);
  /// For an optimizer that asks for gradients itself.
  void update_by(const OptimizerAdapter::Closure& closure);
  void note_no_update() { stats_.updated = false; }
  /// The ranks have met.
  void synchronize();
  void list_state(StateFields& fields);

 private:
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  bool is_finite(std::size_t gradient_count);
  void apply(const std::vector<ParameterGroup>& groups, const std::vector<at::Tensor>& gradients);
  void note_outcome(bool finite);

  OptimizerAdapter& adapter_;
  const Weights& weights_;
  Reducer& reducer_;
  std::optional<double> max_grad_norm_;
  bool sends_half_;
  std::optional<LossScaler> scaler_;
  std::optional<RunningStatistics> statistics_;
  std::optional<LayerwiseRule> layerwise_;
  std::optional<Dgc> dgc_;
  std::optional<LocalSgd> local_sgd_;

  OptimizerStats stats_;
  /// Left on its device until someone asks.
  at::Tensor norm_;
  /// Updates skipped in a row with no lower loss scale to try.
  std::int64_t hopeless_ = 0;
};

}  // namespace refleet::detail
