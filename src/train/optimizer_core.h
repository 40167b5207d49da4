// A distributed optimizer, as C++ and Python, eager mode and programs all share it.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/group.h>
#include <refleet/report.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "interop/autocast/autocast_scope.h"
#include "train/gradients/gradient_accumulator.h"
#include "train/gradients/gradient_hooks.h"
#include "train/gradients/reducer.h"
#include "train/gradients/stale_gradients.h"
#include "train/gradients/weights.h"
#include "train/strategy/composition.h"
#include "train/update/updater.h"

namespace refleet::detail {

class BudgetCore;

/// Counts micro-batches into windows, and hands each finished window to the updater.
class OptimizerCore {
 public:
  using Backward = std::function<void(const at::Tensor& loss)>;

  /// Throws std::invalid_argument, on every rank and with nothing changed.
  OptimizerCore(std::shared_ptr<OptimizerAdapter> adapter, const DistributedStrategy& strategy,
                const Group& group, std::optional<double> max_grad_norm);

  [[nodiscard]] const Composition& composition() const { return composition_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] const Updater& updater() const { return *updater_; }
  [[nodiscard]] const std::string& start_up_program() const { return start_up_program_; }
  /// Null where gradients simply accumulate in `.grad`.
  [[nodiscard]] GradientAccumulator* accumulator() { return accumulator_.get(); }
  [[nodiscard]] bool reduces_gradients() const { return updater_->sharing() == Sharing::kReduced; }
  [[nodiscard]] const Group& group() const { return reducer_.group(); }
  [[nodiscard]] std::string optimizer_name() const { return adapter_->optimizer_name(); }

  /// Before every rank saves or loads. Ranks that would save different steps all throw here.
  void handshake_for_state(bool loads);
  /// This rank's, beside the wrapped optimizer's. Its tensors may be the live ones.
  [[nodiscard]] StateDict state();
  /// Throws std::invalid_argument with nothing changed. With no `saved`, the strategy must keep
  /// none.
  void load_state(const std::optional<StateDict>& saved, const std::function<void()>& load_wrapped);

  /// What forward runs under, until the result is dropped.
  [[nodiscard]] std::shared_ptr<void> enter_forward() { return enter_forward(budget_.get()); }
  void backward(const at::Tensor& loss, double weight, const Backward& run);
  /// The same for a compiled step, with its eager budget, if any, in place of the strategy's.
  [[nodiscard]] std::shared_ptr<void> enter_forward(BudgetCore* budget);
  void backward(const at::Tensor& loss, double weight, const Backward& run, BudgetCore* budget);
  [[nodiscard]] bool has_eager_checkpoints() const { return adapter_->has_eager_checkpoints(); }
  /// Of the strategy's budget in eager mode. Throws std::runtime_error if there is none yet.
  [[nodiscard]] Report report() const;
  /// Returns the closure's result.
  at::Tensor step(const OptimizerAdapter::Closure& closure);
  void flush();
  void synchronize();
  /// Gives its parameters the values of rank 0, before a forward can read them.
  void note_new_group();
  void zero_grad() const;

  /// One micro-batch: begin(), which a failure may follow without harm; its gradients, into the
  /// window or `.grad`; then end(), or fail() if anything before it threw.
  void begin(double weight);
  void end(const at::Tensor& loss);
  void fail();

 private:
  void require_usable(const std::vector<NamedTensor>& new_parameters) const;
  void admit(const std::vector<NamedTensor>& new_parameters);
  void admit_newcomers(const std::vector<ParameterGroup>& groups);
  std::vector<ParameterGroup> checked_groups();
  void warn_of_idle_settings() const;
  void require_eager_recompute();
  [[nodiscard]] bool has_own_state() const;
  void list_state(StateFields& fields);
  [[nodiscard]] bool has_gradients() const;
  void prepare(double weight, bool closes);
  void take_plain_backward();
  at::Tensor step_lbfgs(const OptimizerAdapter::Closure& closure);
  void update();

  std::shared_ptr<OptimizerAdapter> adapter_;
  std::optional<double> max_grad_norm_;
  c10::Device device_;
  Reducer reducer_;
  Composition composition_;
  std::shared_ptr<const CastLists> cast_lists_;
  std::shared_ptr<BudgetCore> budget_;
  bool has_entered_forward_ = false;
  Weights weights_;
  std::optional<Updater> updater_;
  std::unique_ptr<GradientAccumulator> accumulator_;
  std::string start_up_program_;
  /// The latest eager backward's, until step().
  std::unique_ptr<GradientHooks> hooks_;
  bool met_nested_backward_ = false;
  /// How many regions had run at set-up, until the first eager backward has looked.
  std::optional<std::int64_t> regions_at_set_up_;

  StaleGradients stale_;
  MicroBatch batch_;
  /// Of the window so far. The loss is a weighted sum, kept only for adaptive LocalSGD.
  std::int64_t micro_batches_ = 0;
  double loss_weight_ = 0;
  at::Tensor total_loss_;
  bool is_closed_ = false;
  bool awaits_step_ = false;
};

}  // namespace refleet::detail
