// The part of EagerStep that serves autograd: it takes each saved tensor, and hands it back in
// backward, after replaying recorded ops if the tensor has been evicted.
#include <c10/util/ScopeExit.h>

#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "eager_budget/eager_step.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {

/// A saved tensor. As in autograd, it views whatever its storage holds when it is unpacked.
class EagerStep::SavedTensor {
 public:
  SavedTensor(std::shared_ptr<EagerStep> step, TrackedStorage& tracked, const at::Tensor& tensor)
      : step_(std::move(step)),
        tracked_(tracked),
        meta_(TensorMeta::of(tensor)),
        version_(tensor) {}
  SavedTensor(const SavedTensor&) = delete;
  SavedTensor& operator=(const SavedTensor&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): only small lists grow
  ~SavedTensor() {
    {
      const std::scoped_lock lock(step_->released_mutex_);
      step_->released_.push_back(&tracked_);
    }
    if (const Lock lock(step_->mutex_, std::try_to_lock); lock) {
      step_->unsave_released();
    }
  }

  [[nodiscard]] at::Tensor unpack() const {
    version_.check();
    at::Tensor tensor = make_tensor(step_->unpack(tracked_), meta_);
    version_.share_with(tensor);
    return tensor;
  }

 private:
  std::shared_ptr<EagerStep> step_;
  TrackedStorage& tracked_;
  TensorMeta meta_;
  SavedVersion version_;
};

void EagerStep::unsave_released() {
  std::unique_lock lock(released_mutex_);
  while (!released_.empty()) {
    TrackedStorage* tracked = released_.back();
    released_.pop_back();
    lock.unlock();
    // Outside the scope its reader was not observed, and may be on another stream than its replay.
    if (is_paused_ && tracked->was_restored) {
      streams_.lead(device_);
    }
    tracker_.unsave(*tracked);
    lock.lock();
  }
}

Unpacker EagerStep::save(const at::Tensor& tensor) {
  if (unusual_kind(tensor) == nullptr && !tensor._is_zerotensor()) {
    const Lock lock(mutex_);
    log_->has_saved = true;
    has_run_backward_ = has_run_backward_ && is_backward_running();
    TrackedStorage* tracked = tracker_.find(tensor.storage().unsafeGetStorageImpl());
    if (tracked != nullptr && tracked->state != TrackedStorage::State::kExternal) {
      tracker_.save(*tracked);
      return [saved = std::make_shared<SavedTensor>(shared_from_this(), *tracked, tensor)] {
        return saved->unpack();
      };
    }
  }
  return keep_saved_tensor(tensor);
}

c10::Storage EagerStep::unpack(TrackedStorage& tracked) {
  Lock lock(mutex_);
  unsave_released();
  tracker_.sweep(/*in_full=*/false);
  has_run_backward_ = has_run_backward_ || (is_backward_running() && !c10::GradMode::is_enabled());
  if (evictor_) {
    evictor_->note_unpack(tracked);
    evictor_->note_event(StorageTracker::Event::Kind::kUse, tracked.value);
  }
  if (tracked.state != TrackedStorage::State::kEvicted) {
    return tracker_.use(tracked);
  }
  if (is_paused_ && !std::exchange(has_warned_, true)) {
    TORCH_WARN(
        "backward is running outside the memory budget's scope, so nothing limits its memory. Call "
        "it inside; with a strategy's budget, call the optimizer's backward().");
  }
  const c10::Storage keep_alive = rematerialize(tracked.value, lock);
  return tracker_.use(tracked);
}

c10::Storage EagerStep::rematerialize(ValueId target, Lock& lock) {
  if (current_kernel_settings(device_.type()) != kernel_settings_) {
    throw std::runtime_error(
        "the thread count, the default dtype, a precision or a backend's flags have changed since "
        "forward, so the memory budget cannot recompute an evicted tensor as it was. Set them "
        "around both forward and backward.");
  }
  if (is_paused_) {
    tracker_.check_versions();
  }
  const UnobservedScope unobserved;
  const plan::Trace& trace = log_->trace;
  // Keeps alive what the calls have yet to read, and counts its readers among them.
  std::unordered_map<ValueId, std::pair<c10::Storage, int>> inputs;
  const auto is_absent = [&](ValueId value) {
    c10::Storage& storage = inputs[value].first;
    return !storage && !(storage = tracker_.contents(value));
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

  if (evictor_) {
    evictor_->begin_rematerializing();
  }
  const auto end = c10::make_scope_exit([&] {
    if (evictor_) {
      evictor_->end_rematerializing(std::ssize(calls));
    }
  });
  for (const plan::NodeId call : calls) {
    const std::vector<c10::Storage> made = replay(call, take, lock);
    for (std::size_t index = 0; const ValueId value : tracker_.producer(call).op.made) {
      if (const auto wanted = inputs.find(value); wanted != inputs.end() && !wanted->second.first) {
        wanted->second.first = made[index];
      }
      tracker_.restore(value, made[index++]);
    }
  }
  return take(target);
}

std::vector<c10::Storage> EagerStep::replay(plan::NodeId call,
                                            const std::function<c10::Storage(ValueId)>& take,
                                            Lock& lock) {
  const RecordedOp& recorded = tracker_.producer(call);
  std::vector<std::pair<TrackedStorage*, c10::Storage>> unhooked;
  const auto rehook = c10::make_scope_exit([&] {
    for (const auto& [tracked, keep_alive] : unhooked) {
      tracker_.enable_hook(*tracked);
    }
  });
  RecordedOp::Prepared prepared = recorded.prepare([&](ValueId value) {
    c10::Storage storage = take(value);
    if (TrackedStorage* tracked = tracker_.find(storage.unsafeGetStorageImpl())) {
      tracker_.disable_hook(*tracked);
      unhooked.emplace_back(tracked, storage);
    }
    return storage;
  });
  run_kernel(recorded.op.call().handle, prepared.stack, lock, [&] { recorded.run(prepared); });
  log_->calls[call].repeats += evictor_ ? 1 : 0;
  return std::move(prepared.made);
}

}  // namespace refleet::detail
