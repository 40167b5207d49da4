// Turns an accumulation cycle's finished gradients into new weights. It skips an update whose
// gradients overflowed, clips, and runs the user's optimizer or the strategy's LARS, LAMB or DGC.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/stats.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "train/gradients/accumulator.h"
#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"
#include "train/update/dgc.h"
#include "train/update/layerwise_rule.h"
#include "train/update/local_sgd.h"
#include "train/update/loss_scaler.h"
#include "train/update/partial_updates.h"
#include "train/update/shards.h"

namespace refleet::detail {

class Updater {
 public:
  /// `strategy` must have its inactive switches off, as in Composition::strategy.
  Updater(const DistributedStrategy& strategy, std::optional<double> max_grad_norm,
          OptimizerAdapter& adapter, const Weights& weights, Reducer& reducer, c10::Device device);

  /// How the gradients for the next update must be combined across ranks.
  [[nodiscard]] GradientSync sync() const;
  [[nodiscard]] const std::optional<LossScaler>& scaler() const { return scaler_; }
  [[nodiscard]] OptimizerStats stats() const;
  [[nodiscard]] bool has_updated() const { return stats_.updated; }
  [[nodiscard]] std::int64_t update_count() const { return stats_.updates; }
  [[nodiscard]] std::int64_t skipped_steps() const { return stats_.skipped_steps; }

  [[nodiscard]] PartialUpdates& partial() { return partial_; }
  /// For each of the weights, the tensors that its update keeps, without its master.
  [[nodiscard]] std::vector<std::vector<at::Tensor>> state_of(const std::vector<int>& chosen) const;

  /// Call after registering weights.
  void on_new_weights();
  /// Cuts a plain optimizer's state down to this rank's shard.
  void trim_state();
  /// Checks, clips and applies `.grad`. `loss` is the cycle's mean loss on this rank.
  /// `has_grad_scaler` says that the user scales the loss, so that overflows are routine.
  void update(const std::vector<ParameterGroup>& groups, double loss, bool has_grad_scaler);
  /// Starts an update with one weight, whose gradient is then dropped. update() completes it. There
  /// must be no clipping and no loss scale.
  void update_early(int weight, const std::vector<ParameterGroup>& groups, StagedStorages& staged);
  /// The update of an optimizer that evaluates the loss itself, such as L-BFGS.
  void update_by(const OptimizerAdapter::Closure& closure);
  void note_no_update() { stats_.updated = false; }
  /// Makes weights and buffers equal on all ranks. Call after a handshake.
  void synchronize();
  void list_state(StateFields& fields);

 private:
  bool is_finite(std::size_t gradient_count, bool has_grad_scaler);
  /// Updates the weights that have a gradient, without the optimizer's hooks.
  void step_own(const std::vector<ParameterGroup>& groups);
  /// Runs `update` between the optimizer's hooks. Under sharding the ranks then exchange results.
  void step_by(const std::function<void()>& update);
  void apply_whole(const std::vector<ParameterGroup>& groups, bool compresses);
  void apply(const std::vector<ParameterGroup>& groups, const std::vector<at::Tensor>& gradients);

  OptimizerAdapter& adapter_;
  const Weights& weights_;
  Reducer& reducer_;
  std::optional<double> max_grad_norm_;
  bool sends_half_;
  bool is_fully_sharded_;
  std::optional<LossScaler> scaler_;
  std::optional<LayerwiseRule> layerwise_;
  std::optional<Dgc> dgc_;
  std::optional<LocalSgd> local_sgd_;
  std::optional<Shards> shards_;
  PartialUpdates partial_;
  /// The norms of the gradients that update_early() has dropped, in the order of total_norm().
  std::map<std::pair<bool, int>, at::Tensor> early_norms_;

  OptimizerStats stats_;
  /// The latest gradient norm. It stays on its device until needed, to avoid a wait.
  at::Tensor norm_;
  /// Updates skipped in a row with no lower loss scale to try.
  std::int64_t skips_in_a_row_ = 0;
};

}  // namespace refleet::detail
