#include "eager_budget/eager_step.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "backend/backend.h"
#include "base/scope_names.h"
#include "eager_budget/op_recorder.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {
namespace {

/// Finding a source line is slow, so only results above this fraction of the plain peak get one.
constexpr std::int64_t kNamedDivisor = 400;
/// While nothing is saved, recorded ops may hold this fraction of the limit for a later save.
constexpr std::int64_t kOverheadDivisor = 16;
constexpr std::size_t kMostForwardOnlyScopes = 8;
constexpr std::size_t kMostTilingNotes = 8;
/// A scope may span a whole training loop, with evaluation, or with graphs that are never freed.
constexpr std::size_t kMostEventsWithNoBackwardDue = 200'000;

template <typename Action>
auto run_unlocked(EagerStep::Lock& lock, const Action& action) {
  lock.unlock();
  const auto relock = c10::make_scope_exit([&] { lock.lock(); });
  return action();
}

/// Softmax's backward may write over its incoming gradient, a third of a loss's peak, if nothing
/// can read that afterwards. Returns the overload to call, with the gradient appended as `out`.
std::optional<c10::OperatorHandle> overload_over_gradient(const c10::OperatorHandle& op,
                                                          const torch::jit::Stack& stack) {
  if (!op.schema().name().ends_with("softmax_backward_data") || c10::GradMode::is_enabled()) {
    return std::nullopt;
  }
  // These nodes make this one call. A hook that they have would be shown the gradient again.
  const auto node = torch::autograd::get_current_node();
  if (!node || (node->name() != "LogSoftmaxBackward0" && node->name() != "SoftmaxBackward0") ||
      !node->post_hooks().empty()) {
    return std::nullopt;
  }
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor& gradient = arguments[0].toTensor();
  // The node's list of inputs holds one reference, and the dispatch mode's stacks the rest.
  const std::size_t own_references = 1 + DispatchMode::stacks_per_call();
  if (unusual_kind(gradient) != nullptr || gradient.use_count() > own_references ||
      gradient.storage().use_count() > 1 || !gradient.storage().resizable() ||
      !gradient.is_contiguous() || gradient.nbytes() != gradient.storage().nbytes() ||
      gradient.scalar_type() != arguments[3].toScalarType()) {
    return std::nullopt;
  }
  return overwriting_overload(op, arguments, gradient.sizes(), gradient.device(),
                              supports(gradient.device(), Feature::kInPlaceSoftmax));
}

}  // namespace

EagerStep::EagerStep(const StepContext& context, FrontEnd& front_end)
    : front_end_(&front_end),
      device_(context.device),
      tracker_(log_->trace, device_,
               [this](StorageTracker::Event::Kind kind, std::int32_t id) {
                 if (evictor_) {
                   evictor_->note_event(kind, id);
                 }
               }),
      evictor_(std::in_place, *log_, tracker_, context) {
  log_->is_exact = context.is_exact;
}

double EagerStep::run_kernel(const c10::OperatorHandle& handle,
                             std::span<const c10::IValue> arguments, Lock& lock,
                             c10::function_ref<void()> kernel) {
  const bool is_limited = evictor_ && !is_paused_;
  const auto run = [&] {
    const auto start = std::chrono::steady_clock::now();
    run_unlocked(lock, kernel);
    // The user's waits between streams protect only the plain step's allocations. Blocks that we
    // free early, recompute or overwrite are safe only if work runs in the order of its queueing.
    streams_.lead(device_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  if (is_limited) {
    evictor_->begin_op(handle.schema().name());
  }
  if (!is_limited || device_.is_cpu()) {
    return run();
  }
  const AllocationEstimator::Call call(handle, arguments);
  const auto infer = [&] { return result_bytes(handle, arguments); };
  const std::int64_t results = evictor_->estimator().knows(call) ? 0 : run_unlocked(lock, infer);
  return evictor_->run_estimated(call, results, [&] { run(); });
}

void EagerStep::run_op(const c10::OperatorHandle& handle, const OpInfo& info,
                       c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  Lock lock(mutex_);
  unsave_released();
  tracker_.sweep(/*in_full=*/false);
  if (tracker_.saves() == 0 && tracker_.overhead_bytes() > evictor_->limit() / kOverheadDivisor) {
    tracker_.pin_live_values();
  }
  const c10::FunctionSchema& schema = handle.schema();
  if (info.lifts_constant) {
    // The constant may be a view of an array that NumPy goes on writing.
    if (const at::Tensor& tensor = stack.back().toTensor();
        unusual_kind(tensor) == nullptr && !tensor.storage().resizable() &&
        tracker_.find(tensor.storage().unsafeGetStorageImpl()) == nullptr) {
      tracker_.add_external(tensor).has_escaped = true;
    }
    lock.unlock();
    handle.redispatchBoxed(keys, &stack);
    return;
  }
  const bool is_recorded = !is_backward_running() || c10::GradMode::is_enabled();
  has_run_backward_ = has_run_backward_ || (is_backward_running() && !c10::GradMode::is_enabled());
  bool may_repeat = false;
  std::optional<c10::OperatorHandle> reusing;
  if (is_recorded) {
    const KernelSettings settings = current_kernel_settings(device_.type());
    may_repeat = settings == kernel_settings_.value_or(settings);
    kernel_settings_ = kernel_settings_.value_or(settings);
  } else if (!keys.has_any(c10::python_ks)) {
    reusing = overload_over_gradient(handle, stack);
  }
  if (reusing) {
    stack.push_back(stack[stack.size() - schema.arguments().size()]);
    evictor_->note_reuse(static_cast<std::int64_t>(stack.back().toTensor().nbytes()));
  }
  const c10::OperatorHandle& called = reusing ? *reusing : handle;
  const auto arguments = std::span(stack).last(called.schema().arguments().size());
  OpRecorder recorder(tracker_, called, info, keys, arguments, is_recorded, may_repeat);
  double seconds = 0;
  try {
    seconds = run_kernel(called, arguments, lock, [&] {
      const DrawScope draws(recorder.draws());
      called.redispatchBoxed(keys, &stack);
    });
  } catch (...) {
    recorder.fail();
    throw;
  }
  const std::int64_t temporary_bytes = std::max<std::int64_t>(evictor_->temporary_bytes(), 0);
  if (recorder.finish(std::span(stack).last(schema.returns().size()), *log_, seconds,
                      evictor_->expects_evictions())) {
    log_->trace.calls.back().temporary = temporary_bytes;
    evictor_->note_event(StorageTracker::Event::Kind::kCall,
                         static_cast<std::int32_t>(log_->calls.size()) - 1);
    evictor_->match_earlier_steps();
    find_origin_of_latest_call(lock);
  }
}

/// The allocator ignores a block that its data access hook has made copy-on-write.
void EagerStep::record_stream(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                              torch::jit::Stack& stack) {
  const Lock lock(mutex_);
  const at::Tensor tensor = stack[stack.size() - 2].toTensor();
  TrackedStorage* tracked =
      tensor.has_storage() ? tracker_.find(tensor.storage().unsafeGetStorageImpl()) : nullptr;
  if (tracked != nullptr) {
    tracker_.disable_hook(*tracked);
  }
  handle.redispatchBoxed(keys, &stack);
  if (tracked != nullptr) {
    tracker_.enable_hook(*tracked);
  }
}

void EagerStep::find_origin_of_latest_call(Lock& lock) {
  const std::size_t call = log_->calls.size() - 1;
  const std::shared_ptr<const StepLog>& latest = evictor_->plan_cache().latest();
  if (latest && began_with(*latest, log_->calls)) {
    log_->calls[call].origin = latest->calls[call].origin;
    return;
  }
  const std::int64_t peak = std::max(log_->plain_peak_bytes, latest ? latest->plain_peak_bytes : 0);
  if (log_->trace.values[log_->trace.calls[call].outputs.front()].bytes > peak / kNamedDivisor) {
    lock.unlock();
    auto origin = std::make_shared<const Origin>(
        scope_names().empty() ? front_end_->module() : scope_names().back(),
        front_end_->location());
    lock.lock();
    log_->calls[call].origin = std::move(origin);
  }
}

EagerStep::Lock EagerStep::evict_for(std::int64_t bytes) {
  Lock lock(mutex_);
  if (evictor_ && !is_paused_) {
    evictor_->evict_for(bytes, /*is_estimate=*/false);
  }
  return lock;
}

void EagerStep::before_raw_access(c10::StorageImpl& storage) {
  const Lock lock(mutex_);
  if (TrackedStorage* tracked = tracker_.find(&storage); tracked != nullptr && tracked->has_hook) {
    tracker_.before_raw_access(*tracked);
  }
}

void EagerStep::before_unobserved_writes() {
  const Lock lock(mutex_);
  streams_.join(device_);
  unsave_released();
  tracker_.sweep(/*in_full=*/true);
  tracker_.before_unobserved_writes();
}

DeferringStep::Memory EagerStep::memory() {
  const Lock lock(mutex_);
  return {.device = device_,
          .limit = evictor_->limit(),
          .limit_grows = evictor_->is_limit_a_share(),
          .meter = &evictor_->meter()};
}

std::int64_t EagerStep::spare_bytes() {
  const Lock lock(mutex_);
  unsave_released();
  return evictor_->spare_bytes();
}

void EagerStep::run_unrecorded(std::int64_t bytes, c10::function_ref<void()> work) {
  Lock lock(mutex_);
  unsave_released();
  streams_.join(device_);
  evictor_->run_unrecorded(bytes, [&] { run_unlocked(lock, work); });
  streams_.lead(device_);
}

void EagerStep::note_deferred_bytes(std::int64_t bytes) {
  const Lock lock(mutex_);
  evictor_->note_deferred_bytes(bytes);
}

void EagerStep::note_tiling(const std::string& sentence) {
  const Lock lock(mutex_);
  if (std::vector<std::string>& notes = log_->tiling_notes;
      !sentence.empty() && notes.size() < kMostTilingNotes &&
      std::ranges::count(notes, sentence) == 0) {
    notes.push_back(sentence);
  }
}

void EagerStep::pause() {
  const Lock lock(mutex_);
  unsave_released();
  if (!std::exchange(is_paused_, true)) {
    // What backward left saved, such as an unused head, must not make each update check weights.
    const bool listens = tracker_.saves() > 0 && !has_run_backward_;
    tracker_.pause(listens);
    set_global_data_access_hook(shared_from_this(), listens);
  }
}

void EagerStep::resume(FrontEnd& front_end) {
  const Lock lock(mutex_);
  front_end_ = &front_end;
  is_paused_ = false;
  tracker_.resume();
  set_global_data_access_hook(shared_from_this(), /*listens=*/false);
  is_stale_ =
      resumed_at_.size() >= kMostForwardOnlyScopes && tracker_.oldest_save() >= resumed_at_.back();
  resumed_at_.push_back(std::ssize(log_->calls));
}

std::shared_ptr<const StepLog> EagerStep::end() {
  const Lock lock(mutex_);
  pause();
  evictor_->update_totals();
  evictor_.reset();
  // A later backward still reads the trace, and may add values to it.
  return tracker_.saves() == 0 ? log_ : std::make_shared<StepLog>(*log_);
}

std::shared_ptr<const StepLog> EagerStep::log_so_far() {
  const Lock lock(mutex_);
  evictor_->update_totals();
  return std::make_shared<StepLog>(*log_);
}

bool EagerStep::is_over_budget() {
  const Lock lock(mutex_);
  evictor_->update_totals();
  return log_->is_over_budget();
}

bool EagerStep::awaits_backward() {
  const Lock lock(mutex_);
  unsave_released();
  return tracker_.saves() > 0 && !has_run_backward_;
}

void EagerStep::expect_backward(bool is_expected) {
  const Lock lock(mutex_);
  has_run_backward_ = !is_expected;
}

bool EagerStep::is_done() {
  const Lock lock(mutex_);
  return (has_run_backward_ && tracker_.saves() == 0) ||
         (log_->trace.events.size() > kMostEventsWithNoBackwardDue && !awaits_backward());
}

}  // namespace refleet::detail
