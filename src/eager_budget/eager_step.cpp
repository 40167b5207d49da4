#include "eager_budget/eager_step.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/scope_names.h"
#include "eager_budget/backward_reuse.h"
#include "eager_budget/op_entry.h"
#include "eager_budget/result_bytes.h"
#include "interop/dispatch/unseen_ops.h"

namespace refleet::detail {
namespace {

using Kind = StorageTracker::Event::Kind;

/// Finding a source line is slow, so only results above this part of the plain peak get one.
constexpr std::int64_t kNamedDivisor = 400;
/// With nothing saved, recipes may hold this part of the budget in case something will be.
constexpr std::int64_t kRecipesDivisor = 16;
constexpr std::size_t kMostForwardOnlyScopes = 8;
/// A scope may span a whole training loop, with evaluation, or with graphs that are never freed.
constexpr std::size_t kMostEventsWithNoBackwardDue = 200'000;

bool in_backward() {
  return torch::autograd::get_current_graph_task_id() >= 0;
}

template <typename Action>
auto without(EagerStep::Lock& lock, const Action& action) {
  lock.unlock();
  const auto relock = c10::make_scope_exit([&] { lock.lock(); });
  return action();
}

}  // namespace

/// One of autograd's saved tensors. It stands for a storage, with whatever that holds by then.
class EagerStep::Saved {
 public:
  Saved(std::shared_ptr<EagerStep> step, TrackedStorage& slot, const at::Tensor& tensor)
      : step_(std::move(step)), slot_(slot), meta_(TensorMeta::of(tensor)), version_(tensor) {}
  Saved(const Saved&) = delete;
  Saved& operator=(const Saved&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only small lists grow
  ~Saved() {
    {
      const std::scoped_lock lock(step_->released_mutex_);
      step_->released_.push_back(&slot_);
    }
    if (const Lock lock(step_->mutex_, std::try_to_lock); lock) {
      step_->forget_released();
    }
  }

  [[nodiscard]] at::Tensor unpack() const {
    version_.check();
    at::Tensor tensor = make_tensor(step_->unpack(slot_), meta_);
    version_.share_with(tensor);
    return tensor;
  }

 private:
  std::shared_ptr<EagerStep> step_;
  TrackedStorage& slot_;
  TensorMeta meta_;
  SavedVersion version_;
};

EagerStep::EagerStep(const StepSetting& setting, FrontEnd& front_end)
    : front_end_(&front_end),
      device_(setting.device),
      ledger_(log_->trace, setting.device,
              [this](Kind kind, std::int32_t id) {
                if (room_) {
                  room_->note_event(kind, id);
                }
              }),
      setting_(setting),
      room_(std::in_place, *log_, ledger_, setting.meter, setting.experience, setting.allowance) {}

void EagerStep::forget_released() {
  std::unique_lock lock(released_mutex_);
  while (!released_.empty()) {
    TrackedStorage* slot = released_.back();
    released_.pop_back();
    lock.unlock();
    // Outside the scope its reader went unseen, and it may have been made again on another stream.
    if (is_paused_ && slot->was_restored) {
      streams_.lead(device_);
    }
    ledger_.unsave(*slot);
    lock.lock();
  }
}

template <typename Kernel>
double EagerStep::run_kernel(const c10::OperatorHandle& handle,
                             std::span<const c10::IValue> arguments, Lock& lock,
                             const Kernel& kernel) {
  const bool is_limited = room_ && !is_paused_;
  const auto run = [&] {
    const Evictor::Clock::time_point start = Evictor::Clock::now();
    without(lock, kernel);
    // The user's waits between streams hold for the plain step's memory. Blocks that are freed
    // early, made anew or written over are safe only if work runs in the order of its queueing.
    streams_.lead(device_);
    return std::chrono::duration<double>(Evictor::Clock::now() - start).count();
  };
  if (is_limited) {
    room_->begin_op(handle.schema().name());
  }
  if (!is_limited || device_.is_cpu()) {
    return run();
  }
  const GrowthGuess::Call call(handle, arguments);
  const std::int64_t results = setting_->guesses.knows(call)
                                   ? 0
                                   : without(lock, [&] { return result_bytes(handle, arguments); });
  room_->make_for(std::max(results, setting_->guesses.guess(call)), /*is_guess=*/true);
  // What has been dropped or freed since is no part of this op's peak.
  room_->note_live(setting_->meter.take_recent_peak());
  const std::int64_t before = setting_->meter.live();
  run();
  const std::int64_t peak = setting_->meter.take_recent_peak();
  room_->note_peak(peak);
  setting_->guesses.note(call, peak - before);
  return call.cost(peak - before);
}

void EagerStep::run_op(const c10::OperatorHandle& handle, const OpInfo& traits,
                       c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  Lock lock(mutex_);
  forget_released();
  ledger_.sweep(/*in_full=*/false);
  if (ledger_.saves() == 0 && ledger_.own_bytes() > room_->limit() / kRecipesDivisor) {
    ledger_.forget_recipes();
  }
  const c10::FunctionSchema& schema = handle.schema();
  if (traits.lifts_constant) {
    // It may be a view of an array that NumPy goes on writing.
    if (const at::Tensor& tensor = stack.back().toTensor();
        unusual_kind(tensor) == nullptr && !tensor.storage().resizable() &&
        ledger_.find(tensor.storage().unsafeGetStorageImpl()) == nullptr) {
      ledger_.add_found(tensor).is_exposed = true;
    }
    lock.unlock();
    handle.redispatchBoxed(keys, &stack);
    return;
  }
  const bool is_recorded = !in_backward() || c10::GradMode::is_enabled();
  has_met_backward_ = has_met_backward_ || (in_backward() && !c10::GradMode::is_enabled());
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
    room_->note_reuse(static_cast<std::int64_t>(stack.back().toTensor().nbytes()));
  }
  const c10::OperatorHandle& called = reusing ? *reusing : handle;
  const auto arguments = std::span(stack).last(called.schema().arguments().size());
  OpEntry entry(ledger_, called, traits, keys, arguments, is_recorded, may_repeat);
  double seconds = 0;
  try {
    seconds = run_kernel(called, arguments, lock, [&] { called.redispatchBoxed(keys, &stack); });
  } catch (...) {
    entry.fail();
    throw;
  }
  const std::int64_t temporary_bytes = std::max<std::int64_t>(room_->temporary_bytes(), 0);
  if (entry.finish(std::span(stack).last(schema.returns().size()), *log_, seconds,
                   room_->expects_pressure())) {
    log_->trace.calls.back().temporary = temporary_bytes;
    room_->note_event(Kind::kCall, static_cast<std::int32_t>(log_->calls.size()) - 1);
    room_->follow();
    name_latest_call(lock);
  }
}

/// The allocator ignores a block whose tripwire has made it copy-on-write.
void EagerStep::record_stream(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                              torch::jit::Stack& stack) {
  const Lock lock(mutex_);
  const at::Tensor tensor = stack[stack.size() - 2].toTensor();
  TrackedStorage* slot =
      tensor.has_storage() ? ledger_.find(tensor.storage().unsafeGetStorageImpl()) : nullptr;
  if (slot != nullptr) {
    ledger_.disarm(*slot);
  }
  handle.redispatchBoxed(keys, &stack);
  if (slot != nullptr) {
    ledger_.arm(*slot);
  }
}

void EagerStep::name_latest_call(Lock& lock) {
  const std::size_t call = log_->calls.size() - 1;
  const std::shared_ptr<const StepLog>& latest = setting_->experience.latest();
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

Unpacker EagerStep::save(const at::Tensor& tensor) {
  if (unusual_kind(tensor) == nullptr && !tensor._is_zerotensor()) {
    const Lock lock(mutex_);
    log_->has_saved = true;
    has_met_backward_ = has_met_backward_ && in_backward();
    TrackedStorage* slot = ledger_.find(tensor.storage().unsafeGetStorageImpl());
    if (slot != nullptr && slot->state != TrackedStorage::State::kFound) {
      ledger_.save(*slot);
      return [saved = std::make_shared<Saved>(shared_from_this(), *slot, tensor)] {
        return saved->unpack();
      };
    }
  }
  return [kept = tensor.tensor_data(), version = SavedVersion(tensor)] {
    version.check();
    return kept;
  };
}

c10::Storage EagerStep::unpack(TrackedStorage& slot) {
  Lock lock(mutex_);
  forget_released();
  ledger_.sweep(/*in_full=*/false);
  has_met_backward_ = has_met_backward_ || (in_backward() && !c10::GradMode::is_enabled());
  if (room_) {
    room_->reach(slot);
    room_->note_event(Kind::kUse, slot.value);
  }
  if (slot.state != TrackedStorage::State::kEvicted) {
    return ledger_.use(slot);
  }
  if (is_paused_ && !std::exchange(has_warned_, true)) {
    TORCH_WARN(
        "backward is running outside the memory budget's scope, so nothing limits its memory. Call "
        "it inside; with a strategy's budget, call the optimizer's backward().");
  }
  const c10::Storage pinned = remake(slot.value, lock);
  return ledger_.use(slot);
}

c10::Storage EagerStep::remake(ValueId target, Lock& lock) {
  if (current_kernel_settings(device_.type()) != kernel_settings_) {
    throw std::runtime_error(
        "the thread count, the default dtype, a precision or a backend's flags have changed since "
        "forward, so the memory budget cannot make a dropped tensor again as it was. Set them "
        "around both forward and backward.");
  }
  if (is_paused_) {
    ledger_.notice_unseen_writes();
  }
  const UnseenOps unseen;
  const plan::Trace& trace = log_->trace;
  // What the calls have yet to read, pinned, with the number of its readers among them.
  std::unordered_map<ValueId, std::pair<c10::Storage, int>> inputs;
  const auto is_absent = [&](ValueId value) {
    c10::Storage& storage = inputs[value].first;
    return !storage && !(storage = ledger_.contents(value));
  };
  const std::vector<plan::NodeId> calls = walker_.calls_behind(trace, target, is_absent);
  for (const plan::NodeId call : calls) {
    for (const ValueId input : trace.calls[call].inputs) {
      is_absent(input);
      ++inputs[input].second;
    }
  }
  inputs[target].second = 1;
  const auto take = [&](ValueId value) {
    auto& [storage, readers] = inputs.at(value);
    return --readers == 0 ? std::move(storage) : storage;
  };

  if (room_) {
    room_->begin_remaking();
  }
  const auto end = c10::make_scope_exit([&] {
    if (room_) {
      room_->end_remaking(std::ssize(calls));
    }
  });
  for (const plan::NodeId call : calls) {
    const std::vector<c10::Storage> made = repeat(call, take, lock);
    for (std::size_t index = 0; const ValueId value : ledger_.recipe(call).op.made) {
      if (const auto wanted = inputs.find(value); wanted != inputs.end() && !wanted->second.first) {
        wanted->second.first = made[index];
      }
      ledger_.restore(value, made[index++]);
    }
  }
  return take(target);
}

std::vector<c10::Storage> EagerStep::repeat(plan::NodeId call,
                                            const std::function<c10::Storage(ValueId)>& take,
                                            Lock& lock) {
  const RecordedOp& recipe = ledger_.recipe(call);
  std::vector<std::pair<TrackedStorage*, c10::Storage>> disarmed;
  const auto rearm = c10::make_scope_exit([&] {
    for (const auto& [slot, pinned] : disarmed) {
      ledger_.arm(*slot);
    }
  });
  RecordedOp::Prepared prepared = recipe.prepare([&](ValueId value) {
    c10::Storage storage = take(value);
    if (TrackedStorage* slot = ledger_.find(storage.unsafeGetStorageImpl())) {
      ledger_.disarm(*slot);
      disarmed.emplace_back(slot, storage);
    }
    return storage;
  });
  run_kernel(recipe.op.call().handle, prepared.stack, lock, [&] { recipe.run(prepared); });
  log_->calls[call].repeats += room_ ? 1 : 0;
  return std::move(prepared.made);
}

EagerStep::Lock EagerStep::make_room(std::int64_t bytes) {
  Lock lock(mutex_);
  if (room_ && !is_paused_) {
    room_->make_for(bytes, /*is_guess=*/false);
  }
  return lock;
}

void EagerStep::before_raw_access(c10::StorageImpl& storage) {
  const Lock lock(mutex_);
  if (TrackedStorage* slot = ledger_.find(&storage); slot != nullptr && slot->is_armed) {
    ledger_.before_raw_access(*slot);
  }
}

void EagerStep::before_unseen_writes() {
  const Lock lock(mutex_);
  streams_.join(device_);
  forget_released();
  ledger_.sweep(/*in_full=*/true);
  ledger_.before_unseen_writes();
}

void EagerStep::pause() {
  const Lock lock(mutex_);
  forget_released();
  if (!std::exchange(is_paused_, true)) {
    ledger_.pause();
    // What a backward has left, such as an unused head, must not make every update check its
    // weights.
    set_global_data_access_hook(shared_from_this(), ledger_.saves() > 0 && !has_met_backward_);
  }
}

void EagerStep::resume(FrontEnd& front_end) {
  const Lock lock(mutex_);
  front_end_ = &front_end;
  is_paused_ = false;
  ledger_.resume();
  set_global_data_access_hook(shared_from_this(), /*listens=*/false);
  is_stale_ =
      resumed_at_.size() >= kMostForwardOnlyScopes && ledger_.oldest_save() >= resumed_at_.back();
  resumed_at_.push_back(std::ssize(log_->calls));
}

std::shared_ptr<const StepLog> EagerStep::end() {
  const Lock lock(mutex_);
  pause();
  room_->sum_up();
  room_.reset();
  setting_.reset();
  // A later backward still reads the trace, and may add values to it.
  return ledger_.saves() == 0 ? log_ : std::make_shared<StepLog>(*log_);
}

std::shared_ptr<const StepLog> EagerStep::log_so_far() {
  const Lock lock(mutex_);
  room_->sum_up();
  return std::make_shared<StepLog>(*log_);
}

bool EagerStep::is_over_budget() {
  const Lock lock(mutex_);
  room_->sum_up();
  return log_->is_over_budget();
}

bool EagerStep::awaits_backward() {
  const Lock lock(mutex_);
  forget_released();
  return ledger_.saves() > 0 && !has_met_backward_;
}

bool EagerStep::is_done() {
  const Lock lock(mutex_);
  return (has_met_backward_ && ledger_.saves() == 0) ||
         (log_->trace.events.size() > kMostEventsWithNoBackwardDue && !awaits_backward());
}

}  // namespace refleet::detail
