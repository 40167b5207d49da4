// One forward and backward under the eager budget. It runs and records each op that the budget
// intercepts, and takes over the tensors that autograd saves, so that they can be evicted.
#pragma once

#include <refleet/detail/front_end.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "deferred/deferrer.h"
#include "eager_budget/evictor.h"
#include "interop/autograd/saved_tensors.h"
#include "interop/dispatch/op_info.h"
#include "interop/tensor/data_access_hook.h"
#include "interop/tensor/used_streams.h"

namespace refleet::detail {

/// Saved tensors keep their step alive, so a backward may follow end(). Nothing is evicted then.
class EagerStep final : public DataAccessHook,
                        public DeferringStep,
                        public std::enable_shared_from_this<EagerStep> {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  EagerStep(const StepContext& context, FrontEnd& front_end);

  void run_op(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
              torch::jit::Stack& stack);
  void record_stream(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                     torch::jit::Stack& stack);
  Unpacker save(const at::Tensor& tensor);
  /// Frees memory for an allocation on any thread, which must happen before the lock is released.
  [[nodiscard]] Lock evict_for(std::int64_t bytes);
  void before_raw_access(c10::StorageImpl& storage) override;
  /// Call before kernels that may write any older tensor on the device, other than a weight.
  void before_unobserved_writes();

  // Under FSDP2: see fsdp_step.cpp.
  void trust_refills();
  void run_op_of_fsdp(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack);
  void make_room_for_gathered_weights();
  /// What the code refers to now will never be recomputed.
  void pin_live_values();
  /// The ops since then can be recomputed even after their weights have been freed, as they are by
  /// another graph's backward.
  void keep_latest_weights();
  /// How many tensors that recorded ops read have no memory now.
  [[nodiscard]] std::int64_t count_freed_weights();

  [[nodiscard]] Memory memory() override;
  [[nodiscard]] std::int64_t spare_bytes() override;
  [[nodiscard]] std::string location() override { return front_end_->location(); }
  void run_unrecorded(std::int64_t bytes, c10::function_ref<void()> work) override;
  void note_deferred_bytes(std::int64_t bytes) override;
  void note_tiling(const std::string& sentence) override;

  /// Between two scopes of the budget the step is paused, and ops are not observed.
  void pause();
  void resume(FrontEnd& front_end);
  std::shared_ptr<const StepLog> end();

  [[nodiscard]] std::shared_ptr<const StepLog> log_so_far();
  [[nodiscard]] bool is_over_budget();
  [[nodiscard]] bool awaits_backward() override;
  void widen_limit(std::int64_t bytes) {
    if (evictor_) {
      evictor_->widen_limit(bytes);
    }
  }
  /// Overrides the guess that a step awaits backward until one has run.
  void expect_backward(bool is_expected);
  /// Whether backward has freed all that was saved, or the step has grown long and awaits none.
  [[nodiscard]] bool is_done();
  /// Whether scope after scope has run a forward and discarded it with no backward.
  [[nodiscard]] bool is_stale() const { return is_stale_; }

 private:
  class SavedTensor;

  /// Returns the kernel's cost. Unlocks meanwhile, since the kernel's threads may allocate.
  double run_kernel(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments,
                    Lock& lock, c10::function_ref<void()> kernel);
  void find_origin_of_latest_call(Lock& lock);
  c10::Storage unpack(TrackedStorage& tracked);
  c10::Storage rematerialize(ValueId target, Lock& lock);
  std::vector<c10::Storage> replay(plan::NodeId call,
                                   const std::function<c10::Storage(ValueId)>& take, Lock& lock);
  void unsave_released();

  std::recursive_mutex mutex_;
  /// Valid only while a scope is open.
  FrontEnd* front_end_;
  c10::Device device_;
  std::shared_ptr<StepLog> log_ = std::make_shared<StepLog>();
  StorageTracker tracker_;
  /// Empty after end().
  std::optional<Evictor> evictor_;
  plan::Walker walker_;
  UsedStreams streams_;
  std::optional<KernelSettings> kernel_settings_;
  /// The largest buffer that FSDP2 has gathered weights into, since it last copied one out.
  std::int64_t gathered_bytes_ = 0;
  /// How many calls had run at the latest pin_live_values().
  std::size_t calls_at_pinning_ = 0;
  bool is_paused_ = false;
  /// Whether a backward has run since forward last saved a tensor. create_graph does not count.
  bool has_run_backward_ = false;
  bool has_warned_ = false;
  /// How many calls had run as each scope but the first began.
  std::vector<std::int64_t> resumed_at_;
  bool is_stale_ = false;
  /// Saved tensors destroyed while another thread held `mutex_`. Their destructors must not block
  /// on it, since that thread may be waiting for the GIL.
  std::mutex released_mutex_;
  std::vector<TrackedStorage*> released_;
};

}  // namespace refleet::detail
