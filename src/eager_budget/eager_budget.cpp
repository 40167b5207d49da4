#include "eager_budget/eager_budget.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "base/format.h"
#include "base/refusal.h"
#include "deferred/deferred_key.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

thread_local EagerBudget* entered_budget = nullptr;

/// A data loader's worker inherits the scope of the thread that forks it.
int forks_so_far() {
  static std::atomic<int> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

std::optional<MemoryLimit> limit_on(const BudgetRule& rule, c10::Device device) {
  // The plain peak is not known before the step has run, so a share follows the peak so far.
  if (rule.kind == BudgetRule::Kind::kPercent) {
    return MemoryLimit::of_share(std::min(rule.percent, 1e4) / 100);
  }
  const auto bytes = resolve_budget(rule, 0, [&] { return available_memory(device); });
  if (bytes == kUnlimitedBytes) {
    return std::nullopt;
  }
  return bytes ? MemoryLimit::of_bytes(*bytes) : MemoryLimit::smallest();
}

void refuse_graph_in_capture() {
  if (DispatchMode::is_capturing()) {
    throw Refusal("it uses a CUDA graph, whose kernels a program would leave out",
                  "Call the graph's code itself")
        .at({});
  }
}

}  // namespace

/// Passes the allocator's calls to the current step. They come from any thread, even between steps.
class EagerBudget::StepReclaimer final : public Reclaimer {
 public:
  void set_step(std::shared_ptr<EagerStep> step) {
    const std::scoped_lock lock(mutex_);
    step_.swap(step);
  }

  void before_allocation(std::int64_t bytes, c10::function_ref<void()> allocate) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<EagerStep> step = step_;
    lock.unlock();
    const EagerStep::Lock step_lock = step ? step->evict_for(bytes) : EagerStep::Lock();
    allocate();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<EagerStep> step_;
};

EagerBudget::EagerBudget(const Budget& budget, bool exact)
    : rule_(rule_of(budget)), is_exact_(exact), reclaimer_(std::make_shared<StepReclaimer>()) {}

EagerBudget::EagerBudget(std::shared_ptr<BudgetSource> source, bool exact)
    : EagerBudget(Budget(), exact) {
  source_ = std::move(source);
  rule_ = {.kind = BudgetRule::Kind::kBytes};
}

// NOLINTNEXTLINE(bugprone-exception-escape): only small lists grow
EagerBudget::~EagerBudget() {
  if (is_inside()) {
    close_scope();
  }
  reclaimer_->set_step(nullptr);
  if (step_) {
    step_->end();
  }
}

bool EagerBudget::is_entered() {
  return entered_budget != nullptr;
}

EagerStep* EagerBudget::limited_step() {
  return is_entered() && entered_budget->limit_ ? entered_budget->step_.get() : nullptr;
}

void EagerBudget::start_over() {
  if (step_) {
    end_step(/*is_whole=*/false);
  }
  limit_ = limit_on(rule_, device_);
  meter_.reset();
  meter_ = MemoryMeter::start(device_, limit_ ? limit_->bytes() : kUnlimitedBytes);
  meter_->announce_to(reclaimer_);
  begin_step();
}

void EagerBudget::begin_step() {
  step_ = std::make_shared<EagerStep>(
      StepContext{.device = device_,
                  .meter = *meter_,
                  .plan_cache = plan_cache_,
                  .estimator = estimator_,
                  .limit = limit_.value_or(MemoryLimit::of_bytes(kUnlimitedBytes)),
                  .is_exact = is_exact_},
      *front_end_);
  reclaimer_->set_step(step_);
  if (dispatch_mode_) {
    set_thread_deferrer(&deferrer_, step_.get());
  }
}

void EagerBudget::end_step(bool is_whole) {
  reclaimer_->set_step(nullptr);
  set_thread_deferrer(nullptr, nullptr);
  const std::shared_ptr<const StepLog> log = std::exchange(step_, nullptr)->end();
  deferrer_.end_step();
  // What follows a backward in its scope, such as the update, is not worth a report.
  if (is_whole && (log->has_saved || log->is_over_budget() || !has_logged_in_scope_)) {
    has_logged_in_scope_ = true;
    latest_ = log;
  }
  if (is_whole && log->has_saved) {
    plan_cache_.learn(log);
  }
  if (is_whole && log->is_over_budget()) {
    overrun_ = log;
  }
}

void EagerBudget::report_overrun() {
  const std::shared_ptr<const StepLog> log = std::exchange(overrun_, nullptr);
  if (!log) {
    return;
  }
  const std::int64_t budget = log->budget_bytes.value_or(0);
  if (log->final_limit > budget) {
    const BudgetError error = overrun_error(log);
    throw BudgetError(latest_error_.emplace(source_ ? source_->explained(error) : error));
  }
  if (log->peak_bytes - budget > warned_excess_) {
    warned_excess_ = log->peak_bytes - budget;
    front_end_->warn(format(
        "a step took {} bytes, over its budget of {}: on this device an op's needs are known "
        "only once it has run at that size. Lower the budget by the difference.",
        log->peak_bytes, budget));
  }
}

void EagerBudget::rethrow_if_own(std::string_view message) const {
  if (latest_error_ && message.starts_with(latest_error_->what())) {
    throw BudgetError(*latest_error_);
  }
}

void EagerBudget::enter(FrontEnd& front_end) {
  if (is_entered() || DispatchMode::is_capturing()) {
    throw std::logic_error(
        "a memory budget cannot be entered inside another, or inside a compiled step; keep only "
        "the outer one");
  }
  if (std::thread::id nobody;
      !inside_.compare_exchange_strong(nobody, std::this_thread::get_id())) {
    throw std::logic_error("another thread is inside this memory budget; give each thread its own");
  }
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  was_multithreaded_ = autograd.get_multithreading_enabled();
  auto undo = c10::make_scope_exit([this] { close_scope(); });
  entered_budget = this;
  front_end_ = &front_end;
  has_logged_in_scope_ = false;
  fsdp_.reset();
  forks_at_entry_ = forks_so_far();
  if (step_ && (step_->awaits_backward() || !limit_)) {
    meter_->resume();
    step_->resume(front_end);
  } else {
    if (const std::shared_ptr<const StepLog> log = latest_; source_) {
      rule_.bytes = source_->next_budget(front_end, log ? log->plain_peak_bytes : 0);
    }
    start_over();
  }
  if (limit_) {
    // Backward then runs on this thread, on any device.
    autograd.set_multithreading_enabled(false);
    saved_tensor_hooks_ = front_end_->pack_saved_tensors([this](const at::Tensor& tensor) {
      if (step_->is_stale() && !is_backward_running()) {
        start_over();
      }
      return step_->save(tensor);
    });
    // Custom ops can be unregistered, and their handles used again.
    std::erase_if(op_infos_, [](const auto& entry) { return entry.second.is_custom; });
    dispatch_mode_.emplace(static_cast<OpObserver&>(*this), DispatchMode::Purpose::kBudget);
    kernel_registration_ = DispatchMode::keep_registered();
    set_thread_data_access_hook(this);
    set_thread_deferrer(&deferrer_, step_.get());
  }
  undo.release();
}

void EagerBudget::close_scope() {
  set_thread_deferrer(nullptr, nullptr);
  set_thread_data_access_hook(nullptr);
  dispatch_mode_.reset();
  saved_tensor_hooks_.reset();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  if (meter_) {
    meter_->pause();
  }
  entered_budget = nullptr;
  front_end_ = nullptr;
  inside_ = std::thread::id();
}

void EagerBudget::finish_deferred() {
  try {
    deferrer_.compute({}, "", step_.get());
  } catch (...) {
    end_step(/*is_whole=*/false);
    overrun_.reset();
    throw;
  }
}

void EagerBudget::leave(Leaving leaving) {
  if (!is_inside()) {
    throw std::logic_error("this thread is not inside the memory budget");
  }
  const auto close = c10::make_scope_exit([this] { close_scope(); });
  if ((leaving == Leaving::kDone || leaving == Leaving::kAbandoned) && limit_) {
    finish_deferred();
  }
  const bool awaits_backward =
      limit_ ? step_->awaits_backward() : leaving == Leaving::kBeforeBackward;
  if (leaving == Leaving::kByError || leaving == Leaving::kAbandoned) {
    end_step(/*is_whole=*/false);
    overrun_.reset();
  } else if (!awaits_backward || (leaving == Leaving::kDone && step_->is_over_budget())) {
    end_step(/*is_whole=*/true);
    if (leaving == Leaving::kDone) {
      report_overrun();
    }
  } else {
    step_->pause();
    if (leaving == Leaving::kDone) {
      latest_ = step_->log_so_far();
    }
  }
}

std::shared_ptr<void> EagerBudget::enter_forward(FrontEnd& front_end) {
  if (is_inside()) {
    return nullptr;
  }
  enter(front_end);
  return {nullptr, [this](void* /*nothing*/) {
            if (is_inside()) {
              leave(Leaving::kBeforeBackward);
            }
          }};
}

void EagerBudget::run(FrontEnd& front_end, const std::function<void()>& action) {
  if (is_inside()) {
    action();
    return;
  }
  enter(front_end);
  try {
    action();
  } catch (...) {
    leave(Leaving::kByError);
    throw;
  }
  leave(Leaving::kDone);
}

bool EagerBudget::awaits_backward() const {
  return step_ && (step_->awaits_backward() || !limit_);
}

void EagerBudget::expect_backward(bool is_expected) {
  if (step_) {
    step_->expect_backward(is_expected);
  }
}

std::int64_t EagerBudget::limit_bytes() const {
  const std::optional<MemoryLimit> limit = limit_on(rule_, device_);
  const std::shared_ptr<const StepLog> log = latest_;
  if (limit && limit->is_share() && log) {
    return log->budget_bytes.value_or(0);
  }
  return limit ? limit->bytes() : kUnlimitedBytes;
}

Report EagerBudget::report() const {
  if (const std::shared_ptr<const StepLog> log = latest_) {
    Report report = report_of_step(log);
    if (source_) {
      source_->complete(report);
    }
    return report;
  }
  throw std::runtime_error("no step has run under the memory budget yet");
}

/// Begins a new step at the first op on a device, or at the first after a finished backward.
void EagerBudget::begin_step_if_due(std::span<const c10::IValue> arguments) {
  if (is_backward_running()) {
    step_->widen_limit(source_ ? source_->take_freed_bytes() : 0);
    return;
  }
  if (const c10::Device device = device_.is_cpu() ? device_of_call(arguments) : device_;
      device != device_ && !device.is_meta()) {
    device_ = device;
    start_over();
  } else if (step_->is_done()) {
    deferrer_.compute({}, "", step_.get());
    end_step(/*is_whole=*/true);
    begin_step();
    report_overrun();
  }
}

/// Only a block's own weights are there during its backward, so nothing may be recomputed across
/// the edge of a block.
void EagerBudget::follow_fsdp(FsdpHooks::Mark mark) {
  using Hook = FsdpHooks::Hook;
  if (mark.hook == Hook::kNone) {
    return;
  }
  if (source_) {
    refuse_fsdp();
  }
  step_->trust_refills();
  if (mark.hook == Hook::kPostForward && mark.begins) {
    deferrer_.before_weights_are_freed();
    freed_weights_ = step_->count_freed_weights();
  } else if (mark.hook == Hook::kPostForward) {
    // The outermost module usually keeps its weights, and its logits need not be held.
    if (fsdp_.is_in_module() || step_->count_freed_weights() > freed_weights_) {
      step_->pin_live_values();
    } else {
      step_->keep_latest_weights();
    }
  } else if (mark.hook == Hook::kPreForward && mark.begins) {
    step_->pin_live_values();
  } else if (mark.hook == Hook::kPostBackward && mark.begins) {
    deferrer_.compute({}, "", step_.get());
  } else if (mark.hook == Hook::kCopyOut && mark.begins) {
    step_->make_room_for_gathered_weights();
  }
}

void EagerBudget::observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                          torch::jit::Stack& stack) {
  const OpInfo& info = op_infos_.try_emplace(handle, handle).first->second;
  const bool is_forked = forks_so_far() != forks_at_entry_;
  if (info.is_marker && !is_forked) {
    follow_fsdp(fsdp_.note(handle.schema(), stack));
  }
  const bool computes = !info.is_marker && (!info.only_views || info.lifts_constant) && !is_forked;
  if (computes) {
    begin_step_if_due(std::span(stack).last(handle.schema().arguments().size()));
  }
  if (deferrer_.take(handle, info, keys, stack, is_forked ? nullptr : step_.get())) {
    return;
  }
  if (computes && fsdp_.is_inside()) {
    step_->run_op_of_fsdp(handle, keys, stack);
  } else if (computes) {
    step_->run_op(handle, info, keys, stack);
  } else if (info.is_marker && has_fact(handle.schema().name(), OpFact::kRecordsStream)) {
    step_->record_stream(handle, keys, stack);
  } else {
    handle.redispatchBoxed(keys, &stack);
  }
}

void EagerBudget::before_raw_access(c10::StorageImpl& storage) {
  if (step_) {
    step_->before_raw_access(storage);
  }
}

void before_graph_replay() {
  refuse_graph_in_capture();
  if (EagerStep* step = EagerBudget::limited_step()) {
    step->before_unobserved_writes();
  }
}

void before_graph_recording() {
  refuse_graph_in_capture();
  if (EagerBudget::limited_step() != nullptr) {
    throw std::runtime_error(
        "a CUDA graph cannot be recorded inside a memory budget, which would take its ops for done "
        "and free memory that it uses. Record it before the budget's scope, and replay it inside. "
        "With torch.compile, use a mode without CUDA graphs.");
  }
}

}  // namespace refleet::detail
