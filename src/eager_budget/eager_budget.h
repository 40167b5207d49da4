// A memory budget for running code: its scopes, and the steps within them.
#pragma once

#include <refleet/detail/front_end.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "eager_budget/eager_step.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {

/// A step ends with its scope, or inside it once backward is done. A scope that ends between
/// forward and backward leaves its step to the next.
class EagerBudget : OpObserver, DataAccessHook {
 public:
  EagerBudget();
  EagerBudget(const EagerBudget&) = delete;
  EagerBudget& operator=(const EagerBudget&) = delete;
  ~EagerBudget() override;

  /// Whether this thread is inside any budget's scope.
  static bool is_entered();
  /// The step of that scope, or null if there is none or its code runs untouched.
  static EagerStep* followed_step();
  [[nodiscard]] bool is_inside() const { return inside_ == std::this_thread::get_id(); }

  /// Throws std::logic_error inside a scope of any budget, or if another thread is inside this one.
  void enter(FrontEnd& front_end);
  enum class Leaving : std::uint8_t {
    kDone,
    /// Backward is to follow in another scope, which will report an overrun.
    kBeforeBackward,
    kByError,
  };
  void leave(Leaving leaving);

  /// Null before a step has ended.
  [[nodiscard]] std::shared_ptr<const StepLog> latest() const;

 protected:
  /// Nothing means no limit: the code then runs untouched, and is only measured.
  [[nodiscard]] virtual std::optional<MemoryLimit> limit_on(c10::Device device) const = 0;
  /// For a step that has passed its budget. It may throw.
  virtual void on_overrun(const std::shared_ptr<const StepLog>& log, const FrontEnd& front_end) = 0;

 private:
  class Reclaiming;

  void observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
               torch::jit::Stack& stack) override;
  void before_raw_access(c10::StorageImpl& storage) override;
  /// With a new meter.
  void start_over();
  void begin_step();
  void end_step(bool is_whole);
  void move_on_if_due(std::span<const c10::IValue> arguments);
  void report_overrun();
  void close_scope();

  c10::Device device_ = c10::kCPU;
  std::optional<MemoryLimit> allowance_;
  PlanCache experience_;
  GrowthGuess guesses_;
  std::unique_ptr<MemoryMeter> meter_;
  std::shared_ptr<Reclaiming> reclaiming_;
  std::shared_ptr<EagerStep> step_;
  std::shared_ptr<const StepLog> overrun_;
  std::unordered_map<c10::OperatorHandle, OpInfo> traits_;

  std::atomic<std::thread::id> inside_;
  FrontEnd* front_end_ = nullptr;
  std::optional<DispatchMode> tap_;
  std::shared_ptr<void> tap_readiness_;
  std::shared_ptr<void> packing_;
  bool was_multithreaded_ = true;
  bool has_logged_in_scope_ = false;
  int forks_at_entry_ = 0;

  mutable std::mutex latest_mutex_;
  std::shared_ptr<const StepLog> latest_;
};

}  // namespace refleet::detail
