// One forward and backward under the eager budget.
#pragma once

#include <refleet/detail/front_end.h>

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "eager_budget/evictor.h"
#include "eager_budget/growth_guess.h"
#include "interop/autograd/saved_tensors.h"
#include "interop/dispatch/op_info.h"
#include "interop/tensor/data_access_hook.h"
#include "interop/tensor/used_streams.h"

namespace refleet::detail {

/// What a step uses until its end().
struct StepSetting {
  c10::Device device;
  MemoryMeter& meter;
  const PlanCache& experience;
  GrowthGuess& guesses;
  MemoryLimit allowance;
};

/// Its saved tensors keep it alive, so a backward may come after its end. Nothing is dropped then.
class EagerStep final : public DataAccessHook, public std::enable_shared_from_this<EagerStep> {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  EagerStep(const StepSetting& setting, FrontEnd& front_end);

  void run_op(const c10::OperatorHandle& handle, const OpInfo& traits, c10::DispatchKeySet keys,
              torch::jit::Stack& stack);
  void record_stream(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                     torch::jit::Stack& stack);
  Unpacker save(const at::Tensor& tensor);
  /// From any thread. Nobody else gets room until the lock is released.
  [[nodiscard]] Lock make_room(std::int64_t bytes);
  void before_raw_access(c10::StorageImpl& storage) override;
  /// Before kernels that may write any older tensor on the device, other than a weight.
  void before_unseen_writes();

  /// Between these two, ops go unseen.
  void pause();
  void resume(FrontEnd& front_end);
  std::shared_ptr<const StepLog> end();

  [[nodiscard]] std::shared_ptr<const StepLog> log_so_far();
  [[nodiscard]] bool is_over_budget();
  [[nodiscard]] bool awaits_backward();
  /// Its backward has freed all that it saved; or it has grown long, and awaits none.
  [[nodiscard]] bool is_done();
  /// Scope after scope has run a forward, and let go of it with no backward.
  [[nodiscard]] bool is_stale() const { return is_stale_; }

 private:
  class Saved;

  /// Returns its seconds. The lock is free meanwhile, since the kernel's threads may need room.
  template <typename Kernel>
  double run_kernel(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments,
                    Lock& lock, const Kernel& kernel);
  void name_latest_call(Lock& lock);
  c10::Storage unpack(TrackedStorage& slot);
  c10::Storage remake(ValueId target, Lock& lock);
  std::vector<c10::Storage> repeat(plan::NodeId call,
                                   const std::function<c10::Storage(ValueId)>& take, Lock& lock);
  void forget_released();

  std::recursive_mutex mutex_;
  /// Only while a scope is open.
  FrontEnd* front_end_;
  c10::Device device_;
  std::shared_ptr<StepLog> log_ = std::make_shared<StepLog>();
  StorageTracker ledger_;
  /// Both are empty after the end.
  std::optional<StepSetting> setting_;
  std::optional<Evictor> room_;
  plan::Walker walker_;
  UsedStreams streams_;
  std::optional<KernelSettings> kernel_settings_;
  bool is_paused_ = false;
  /// Since forward last saved a tensor. One that builds a graph does not count.
  bool has_met_backward_ = false;
  bool has_warned_ = false;
  /// How many calls had run as each scope but the first began.
  std::vector<std::int64_t> resumed_at_;
  bool is_stale_ = false;
  /// Saved tensors that died while another thread had the lock. It may be waiting for the GIL.
  std::mutex released_mutex_;
  std::vector<TrackedStorage*> released_;
};

}  // namespace refleet::detail
