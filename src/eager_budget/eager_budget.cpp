#include "eager_budget/eager_budget.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include <stdexcept>
#include <utility>

#include "ir/replay.h"

namespace refleet::detail {
namespace {

EagerBudget*& entered_budget() {
  thread_local EagerBudget* budget = nullptr;
  return budget;
}

/// A data loader's worker inherits the scope of the thread that forks it.
int forks_so_far() {
  static std::atomic<int> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

}  // namespace

/// The allocator may call it from any thread, also while one step gives way to the next.
class EagerBudget::Reclaiming final : public Reclaimer {
 public:
  void serve(std::shared_ptr<EagerStep> step) {
    const std::scoped_lock lock(mutex_);
    step_.swap(step);
  }

  void before_allocation(std::int64_t bytes, c10::function_ref<void()> allocate) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<EagerStep> step = step_;
    lock.unlock();
    const EagerStep::Lock room = step ? step->make_room(bytes) : EagerStep::Lock();
    allocate();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<EagerStep> step_;
};

EagerBudget::EagerBudget() : reclaiming_(std::make_shared<Reclaiming>()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only small lists grow
EagerBudget::~EagerBudget() {
  if (is_inside()) {
    close_scope();
  }
  reclaiming_->serve(nullptr);
  if (step_) {
    step_->end();
  }
}

bool EagerBudget::is_entered() {
  return entered_budget() != nullptr;
}

EagerStep* EagerBudget::followed_step() {
  const EagerBudget* budget = entered_budget();
  return budget != nullptr && budget->allowance_ ? budget->step_.get() : nullptr;
}

void EagerBudget::start_over() {
  if (step_) {
    end_step(/*is_whole=*/false);
  }
  allowance_ = limit_on(device_);
  meter_.reset();
  meter_ = MemoryMeter::start(device_, allowance_ ? allowance_->limit() : kUnlimitedBytes);
  meter_->announce_to(reclaiming_);
  begin_step();
}

void EagerBudget::begin_step() {
  step_ = std::make_shared<EagerStep>(
      StepSetting{.device = device_,
                  .meter = *meter_,
                  .experience = experience_,
                  .guesses = guesses_,
                  .allowance = allowance_.value_or(MemoryLimit::of_bytes(kUnlimitedBytes))},
      *front_end_);
  reclaiming_->serve(step_);
}

void EagerBudget::end_step(bool is_whole) {
  reclaiming_->serve(nullptr);
  const std::shared_ptr<const StepLog> log = std::exchange(step_, nullptr)->end();
  // What follows a backward in its scope, such as the update, is not worth a report.
  if (is_whole && (log->has_saved || log->is_over_budget() || !has_logged_in_scope_)) {
    has_logged_in_scope_ = true;
    const std::scoped_lock lock(latest_mutex_);
    latest_ = log;
  }
  if (is_whole && log->has_saved) {
    experience_.learn(log);
  }
  if (is_whole && log->is_over_budget()) {
    overrun_ = log;
  }
}

void EagerBudget::report_overrun() {
  if (const std::shared_ptr<const StepLog> log = std::exchange(overrun_, nullptr)) {
    on_overrun(log, *front_end_);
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
  entered_budget() = this;
  front_end_ = &front_end;
  has_logged_in_scope_ = false;
  forks_at_entry_ = forks_so_far();
  if (step_ && (step_->awaits_backward() || !allowance_)) {
    meter_->resume();
    step_->resume(front_end);
  } else {
    start_over();
  }
  if (allowance_) {
    // Backward then runs on this thread, on any device.
    autograd.set_multithreading_enabled(false);
    packing_ = front_end_->pack_saved_tensors([this](const at::Tensor& tensor) {
      if (step_->is_stale() && torch::autograd::get_current_graph_task_id() < 0) {
        start_over();
      }
      return step_->save(tensor);
    });
    // Ops from elsewhere can be unregistered, and their handles used again.
    std::erase_if(traits_, [](const auto& entry) { return entry.second.is_custom; });
    tap_.emplace(static_cast<OpObserver&>(*this), DispatchMode::Purpose::kBudget);
    tap_readiness_ = DispatchMode::keep_ready();
    set_thread_data_access_hook(this);
  }
  undo.release();
}

void EagerBudget::close_scope() {
  set_thread_data_access_hook(nullptr);
  tap_.reset();
  packing_.reset();
  c10::AutogradState::get_tls_state().set_multithreading_enabled(was_multithreaded_);
  if (meter_) {
    meter_->pause();
  }
  entered_budget() = nullptr;
  front_end_ = nullptr;
  inside_ = std::thread::id();
}

void EagerBudget::leave(Leaving leaving) {
  if (!is_inside()) {
    throw std::logic_error("this thread is not inside the memory budget");
  }
  const auto close = c10::make_scope_exit([this] { close_scope(); });
  const bool awaits_backward =
      allowance_ ? step_->awaits_backward() : leaving == Leaving::kBeforeBackward;
  if (leaving == Leaving::kByError) {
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
      const std::scoped_lock lock(latest_mutex_);
      latest_ = step_->log_so_far();
    }
  }
}

std::shared_ptr<const StepLog> EagerBudget::latest() const {
  const std::scoped_lock lock(latest_mutex_);
  return latest_;
}

void EagerBudget::move_on_if_due(std::span<const c10::IValue> arguments) {
  if (torch::autograd::get_current_graph_task_id() >= 0) {
    return;
  }
  if (const c10::Device device = device_.is_cpu() ? device_of_call(arguments) : device_;
      device != device_ && !device.is_meta()) {
    device_ = device;
    start_over();
  } else if (step_->is_done()) {
    end_step(/*is_whole=*/true);
    begin_step();
    report_overrun();
  }
}

void EagerBudget::observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                          torch::jit::Stack& stack) {
  const OpInfo& traits = traits_.try_emplace(handle, handle).first->second;
  if (traits.is_marker && has_fact(handle.schema().name(), OpFact::kRecordsStream)) {
    step_->record_stream(handle, keys, stack);
    return;
  }
  if (traits.is_marker || (traits.only_views && !traits.lifts_constant) ||
      forks_so_far() != forks_at_entry_) {
    handle.redispatchBoxed(keys, &stack);
    return;
  }
  move_on_if_due(std::span(stack).last(handle.schema().arguments().size()));
  step_->run_op(handle, traits, keys, stack);
}

void EagerBudget::before_raw_access(c10::StorageImpl& storage) {
  if (step_) {
    step_->before_raw_access(storage);
  }
}

}  // namespace refleet::detail
