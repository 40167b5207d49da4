// The distributed optimizer behind both the C++ and the Python class, for eager and compiled steps.
// A micro-batch is one backward. An accumulation cycle is the micro-batches of one update:
// gradient_merge's `k_steps`, or else one. An Accumulator sums and reduces their
// gradients, and an Updater applies the result.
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
#include "train/gradients/accumulator.h"
#include "train/gradients/gradient_hooks.h"
#include "train/gradients/reducer.h"
#include "train/gradients/sharded_gradient.h"
#include "train/gradients/weights.h"
#include "train/strategy/composition.h"
#include "train/update/update_costs.h"
#include "train/update/updater.h"

namespace refleet::detail {

class EagerBudget;
class JobMemory;
struct RankState;

class OptimizerCore {
 public:
  using Backward = std::function<void(const at::Tensor& loss)>;

  /// Throws std::invalid_argument on every rank, with nothing changed, if the set-up cannot work.
  OptimizerCore(std::shared_ptr<OptimizerAdapter> adapter, const DistributedStrategy& strategy,
                const Group& group, std::optional<double> max_grad_norm);

  [[nodiscard]] const Composition& composition() const { return composition_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  [[nodiscard]] const Updater& updater() const { return *updater_; }
  [[nodiscard]] const std::string& start_up_program() const { return start_up_program_; }
  /// Null if the strategy needs no accumulator, and gradients simply add up in `.grad`.
  [[nodiscard]] Accumulator* accumulator() { return accumulator_.get(); }
  [[nodiscard]] bool reduces_gradients() const {
    return updater_->sync() == GradientSync::kAllReduce;
  }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const Group& group() const { return reducer_.group(); }
  [[nodiscard]] std::string optimizer_name() const { return adapter_->optimizer_name(); }

  /// For a memory limit, which decides where the buckets go. From now on begin() leaves them alone.
  void come_under(const std::shared_ptr<JobMemory>& job) { job_ = job; }
  /// While the result lives, large new tensors go to the host if the job's limit asks for it.
  [[nodiscard]] std::shared_ptr<void> enter_loading();
  [[nodiscard]] const UpdateCosts& update_costs();
  /// Whether the optimizer's state is on the host whatever the limit.
  [[nodiscard]] bool offloads_state() const {
    return composition_.strategy.sharding_configs.optimize_offload;
  }
  /// A clause on why weights cannot be updated in backward. Empty if they can.
  [[nodiscard]] std::string obstacle_to_early_updates();
  [[nodiscard]] PartialUpdates& partial_updates() { return updater_->partial(); }
  /// Makes an accumulator if there is none, so that gradients can be summed on the host.
  void use_accumulator();
  /// Undoes that, if no micro-batch is under way. Returns whether it has.
  bool drop_accumulator();
  /// Call after begin(), if the micro-batch's gradients go to update_early() or to `.grad`.
  void bypass_accumulator();
  /// Starts to fetch what the micro-batch's gradient of the weight will meet: its sum, or else all
  /// that its update uses.
  [[nodiscard]] std::unique_ptr<StagedStorages> stage(int weight);
  void update_early(int weight, at::Tensor gradient, StagedStorages& staged);

  /// Every rank calls this before it saves or loads. All throw if they would save different steps.
  void handshake_for_state(bool loads);
  /// This rank's state, without the wrapped optimizer's. The tensors may be live ones, not copies.
  [[nodiscard]] StateDict state() { return state_fields().dict(); }
  /// The same, which can also make tensors for the fields that have none yet.
  [[nodiscard]] StateFields state_fields();
  /// Tells saving and loading about the weights and the strategy.
  void describe(RankState& state);
  /// Whether the strategy now keeps anything that a plain optimizer's state lacks.
  [[nodiscard]] bool has_own_state() const;
  /// Runs `action` while each parameter is its master or its own rows, whose dtype and shape an
  /// optimizer gives to the state that it makes or loads. `action` must leave the weights alone.
  void with_own_parts(const std::function<void()>& action) const;
  /// Throws std::invalid_argument, and changes nothing, if the state does not fit. `saved` may be
  /// absent only if the strategy keeps no state.
  void load_state(const std::optional<StateDict>& saved, const std::function<void()>& load_wrapped);

  /// Applies autocast, the memory budget and offloading for as long as the result lives.
  [[nodiscard]] std::shared_ptr<void> enter_forward() { return enter_forward(budget_.get()); }
  void backward(const at::Tensor& loss, double weight, const Backward& run);
  /// The same two for a compiled step, whose `budget` (which may be null) replaces the strategy's.
  [[nodiscard]] std::shared_ptr<void> enter_forward(EagerBudget* budget);
  void backward(const at::Tensor& loss, double weight, const Backward& run, EagerBudget* budget);
  [[nodiscard]] bool has_eager_checkpoints() const { return adapter_->has_eager_checkpoints(); }
  /// Reports on the strategy's eager budget. Throws std::runtime_error if no step has used one.
  [[nodiscard]] Report report() const;
  /// Returns the closure's result.
  at::Tensor step(const OptimizerAdapter::Closure& closure);
  /// step() for a GradScaler, which has divided `.grad` by `scale` and may have found an overflow.
  /// Returns whether an update was skipped, which is the same on all ranks that share gradients.
  bool step_unscaled(double scale, bool overflowed);
  /// Call after a plain backward. Its gradients are reduced now if `reduces`, and else in step().
  /// Under gradient merge that is always left to step(), which is what counts a micro-batch.
  void note_plain_backward(bool reduces);
  /// Whether it notices a plain backward by itself.
  [[nodiscard]] bool hooks_plain_backward() const { return shard_ranks_ != nullptr; }
  [[nodiscard]] bool is_in_backward() const { return is_in_backward_; }
  void flush();
  void synchronize();
  /// Gives a new group's parameters the values of rank 0, before a forward can read them.
  void note_new_group();
  void zero_grad() const;

  /// For each micro-batch, call begin(), put the gradients into the accumulator or `.grad`, and
  /// call end(). Call fail() if anything throws on the way. begin() alone needs no undoing.
  void begin(double weight);
  void end(const at::Tensor& loss);
  void fail();

 private:
  /// A gradient that an update has applied already, and left in `.grad`.
  struct StaleGradient {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::int64_t version;
  };

  // optimizer_core.cpp, lbfgs_step.cpp, grad_scaler_step.cpp
  static void require_no_capture();
  void require_eager_recompute();
  void update();
  at::Tensor step_lbfgs(const OptimizerAdapter::Closure& closure);
  void require_one_scale(std::optional<double> scale);
  // parameter_registration.cpp
  std::vector<ParameterGroup> checked_groups();
  void require_usable(const std::vector<NamedTensor>& new_parameters) const;
  void require_shardable(const std::vector<NamedTensor>& parameters);
  void warn_of_set_up() const;
  void register_weights(const std::vector<NamedTensor>& new_parameters);
  [[nodiscard]] bool needs_accumulator(int ranks) const;
  void make_accumulator();
  void register_new_parameters(const std::vector<ParameterGroup>& groups);
  // limited_updates.cpp
  /// Call after the weights or their owners have changed.
  void lay_out_state();
  // micro_batch_counter.cpp
  [[nodiscard]] bool has_gradients() const;
  [[nodiscard]] bool has_fresh_gradients() const;
  void mark_gradients_stale();
  void prepare(double weight, bool flushes);
  void end_plain_backward();
  void after_plain_backward();
  void count_plain_backward();
  // optimizer_state.cpp
  void list_state(StateFields& fields);

  std::shared_ptr<OptimizerAdapter> adapter_;
  std::optional<double> max_grad_norm_;
  c10::Device device_;
  Reducer reducer_;
  Composition composition_;
  /// Whether FSDP2 holds the weights.
  bool is_fully_sharded_ = false;
  /// Null unless sharding is at stage 2.
  std::shared_ptr<const ShardRanks> shard_ranks_;
  std::shared_ptr<const CastLists> cast_lists_;
  std::shared_ptr<EagerBudget> budget_;
  /// The latest memory limit that has applied. A step, an attachment or `budget_` owns it.
  std::weak_ptr<JobMemory> job_;
  std::optional<UpdateCosts> update_costs_;
  bool has_entered_forward_ = false;
  Weights weights_;
  std::optional<Updater> updater_;
  std::unique_ptr<Accumulator> accumulator_;
  std::string start_up_program_;
  /// The hooks of the latest eager backward. They stay until step(), to notice any other backward.
  std::unique_ptr<GradientHooks> hooks_;
  bool saw_nested_backward_ = false;
  bool is_in_backward_ = false;
  /// How many recomputed regions had run at set-up. The first eager backward checks and clears it.
  std::optional<std::int64_t> regions_at_set_up_;

  std::vector<StaleGradient> stale_;
  MicroBatch batch_;
  /// As they were when the micro-batch began.
  std::vector<ParameterGroup> groups_;
  bool bypasses_accumulator_ = false;
  /// Totals of the current cycle. The loss is a weighted sum, kept only for adaptive LocalSGD.
  std::int64_t micro_batches_ = 0;
  double loss_weight_ = 0;
  at::Tensor total_loss_;
  /// Whether `.grad` holds a whole cycle's result. This stays true after a step() that was refused.
  bool is_cycle_complete_ = false;
  /// Whether a micro-batch has ended since the last step().
  bool awaits_step_ = false;
  /// Whether a GradScaler has stepped in the current cycle.
  bool has_grad_scaler_ = false;
  /// Whether the user gives backward() losses that a GradScaler has scaled, as of the latest step.
  bool takes_scaled_losses_ = false;
};

}  // namespace refleet::detail
