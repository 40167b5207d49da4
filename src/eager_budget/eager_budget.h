// A memory budget for code that runs as written, behind memory_budget(), a strategy's budget and
// compile()'s fallback. It follows Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021):
// when memory is short it *evicts* (frees) tensors that autograd has saved, and when backward asks
// for one it *rematerializes* it by replaying the ops that computed it.
//
// EagerBudget intercepts ops, saves and allocations, and hands them to the current EagerStep. There
// an OpRecorder enters each op into the StorageTracker, and the Evictor chooses what to free.
// Before that, the Deferrer may put an op off.
#pragma once

#include <refleet/budget.h>
#include <refleet/detail/front_end.h>
#include <refleet/errors.h>
#include <refleet/report.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <unordered_map>

#include "base/sizes.h"
#include "eager_budget/budget_source.h"
#include "eager_budget/eager_step.h"
#include "eager_budget/fsdp_hooks.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {

/// A *scope* lasts from enter() to leave(). A step ends with its scope, or inside it once backward
/// is done. A scope that ends between forward and backward leaves its step to the next scope.
class EagerBudget : OpObserver, DataAccessHook {
 public:
  enum class Leaving : std::uint8_t {
    kDone,
    kBeforeBackward,  ///< Backward is to follow in another scope, which will report an overrun.
    kAbandoned,       ///< No backward will follow, but the code may still read its loss.
    kByError,
  };

  /// Unless it is `exact`, it defers large results and computes them in tiles.
  explicit EagerBudget(const Budget& budget, bool exact = true);
  EagerBudget(std::shared_ptr<BudgetSource> source, bool exact);
  ~EagerBudget() override;

  /// Whether this thread is inside any budget's scope.
  static bool is_entered();
  /// The step of that scope. Null if there is none, or if its budget is unlimited.
  static EagerStep* limited_step();

  /// Throws std::logic_error inside a scope of any budget, or if another thread is inside this one.
  void enter(FrontEnd& front_end);
  /// Throws BudgetError if the step could not keep the budget.
  void leave(Leaving leaving);
  /// Opens a scope for forward alone, while the result lives. Backward's scope ends the step.
  [[nodiscard]] std::shared_ptr<void> enter_forward(FrontEnd& front_end);
  /// Runs the action in a scope, which it opens unless this thread is inside already.
  void run(FrontEnd& front_end, const std::function<void()>& action);

  /// Whether the next scope would continue the current step.
  [[nodiscard]] bool awaits_backward() const;
  /// Says whether a further backward belongs to the current step, for a caller that knows.
  void expect_backward(bool is_expected);
  /// The limit in bytes. For a share or a source it is the latest step's, and 0 before the first.
  [[nodiscard]] std::int64_t limit_bytes() const;

  /// Describes the latest step. Throws std::runtime_error before the first.
  [[nodiscard]] Report report() const;
  /// An overrun is also thrown from the next op in a scope, where torch's Python turns it into a
  /// plain RuntimeError. Given that error's message, this throws the BudgetError again.
  void rethrow_if_own(std::string_view message) const;

 private:
  class StepReclaimer;

  [[nodiscard]] bool is_inside() const { return inside_ == std::this_thread::get_id(); }
  void observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
               torch::jit::Stack& stack) override;
  void before_raw_access(c10::StorageImpl& storage) override;
  void follow_fsdp(FsdpHooks::Mark mark);
  /// Discards the current step, and begins one with a new meter.
  void start_over();
  void begin_step();
  void end_step(bool is_whole);
  void begin_step_if_due(std::span<const c10::IValue> arguments);
  /// Computes the small values that are still deferred, or ends the scope by the error.
  void finish_deferred();
  void report_overrun();
  void close_scope();

  BudgetRule rule_;
  /// Null unless it sets `rule_` for each step.
  std::shared_ptr<BudgetSource> source_;
  bool is_exact_;
  Deferrer deferrer_{/*starts=*/!is_exact_};
  c10::Device device_ = c10::kCPU;
  /// Empty if there is no limit: the code then runs untouched, and is only measured.
  std::optional<MemoryLimit> limit_;
  PlanCache plan_cache_;
  AllocationEstimator estimator_;
  std::unique_ptr<MemoryMeter> meter_;
  std::shared_ptr<StepReclaimer> reclaimer_;
  std::shared_ptr<EagerStep> step_;
  std::atomic<std::shared_ptr<const StepLog>> latest_;
  std::shared_ptr<const StepLog> overrun_;
  std::optional<BudgetError> latest_error_;
  /// The most that a step has been over its budget with only a warning.
  std::int64_t warned_excess_ = 0;
  std::unordered_map<c10::OperatorHandle, OpInfo> op_infos_;

  std::atomic<std::thread::id> inside_;
  FrontEnd* front_end_ = nullptr;
  std::optional<DispatchMode> dispatch_mode_;
  std::shared_ptr<void> kernel_registration_;
  std::shared_ptr<void> saved_tensor_hooks_;
  FsdpHooks fsdp_;
  /// As FSDP2's latest hook after a forward began.
  std::int64_t freed_weights_ = 0;
  bool was_multithreaded_ = true;
  bool has_logged_in_scope_ = false;
  int forks_at_entry_ = 0;
};

/// A CUDA graph reads and writes memory with no op, so the front end announces its use. Both throw
/// CaptureError in a capture, and recording throws std::runtime_error inside a budget.
void before_graph_replay();
void before_graph_recording();

}  // namespace refleet::detail
