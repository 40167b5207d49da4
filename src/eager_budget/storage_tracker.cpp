#include "eager_budget/storage_tracker.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {
namespace {

/// Code may hold thousands of tensors, and a sweep at every op would then be quadratic.
constexpr std::size_t kSweptPerOp = 256;

c10::Storage clone_unobserved(const c10::Storage& storage) {
  const UnobservedScope unobserved;
  return clone_storage(storage);
}

}  // namespace

TrackedStorage* StorageTracker::find(const c10::StorageImpl* storage) {
  const auto entry = by_storage_.find(storage);
  return entry == by_storage_.end() ? nullptr : entry->second;
}

std::int64_t StorageTracker::counted_bytes(const c10::StorageImpl& storage) const {
  return storage.device() == device_ ? static_cast<std::int64_t>(storage.nbytes()) : 0;
}

ValueId StorageTracker::add_value(TrackedStorage* tracked, std::int64_t bytes) {
  values_.push_back({.tracked = tracked});
  trace_.values.push_back({.bytes = bytes});
  return static_cast<ValueId>(values_.size()) - 1;
}

TrackedStorage& StorageTracker::add(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  storages_.push_back({.storage = tensor.storage().getWeakStorageImpl(),
                       .counter = tensor.unsafeGetTensorImpl()->version_counter()});
  TrackedStorage& tracked = storages_.back();
  tracked.value = add_value(&tracked, counted_bytes(*storage));
  by_storage_[storage] = &tracked;
  return tracked;
}

TrackedStorage& StorageTracker::add_external(const at::Tensor& tensor) {
  TrackedStorage& tracked = add(tensor);
  tracked.is_trainable = tensor.requires_grad();
  tracked.is_weight = tracked.is_trainable &&
                      is_trainable_leaf(tensor.is_view() ? at::Tensor(tensor._base()) : tensor);
  // Memory that cannot be resized is shared, as with NumPy.
  const bool may_change_silently = !tensor.storage().resizable() || !supports_data_access_hooks();
  tracked.has_escaped = !tracked.is_trainable && may_change_silently &&
                        tensor.storage().nbytes() <= kLargestCopiedBytes;
  return tracked;
}

TrackedStorage& StorageTracker::add_result(const at::Tensor& tensor) {
  TrackedStorage& tracked = add(tensor);
  move_to(tracked, State::kInUse);
  tracked.has_escaped = !tensor.storage().resizable();
  enable_hook(tracked);
  return tracked;
}

void StorageTracker::keep_copy(ValueId value, c10::Storage copy) {
  overhead_bytes_ += counted_bytes(*copy.unsafeGetStorageImpl());
  values_[value].copy = std::move(copy);
}

ValueId StorageTracker::add_private(c10::Storage storage) {
  const ValueId value = add_value(nullptr, 0);
  keep_copy(value, std::move(storage));
  return value;
}

ValueId StorageTracker::add_private_copy(const TrackedStorage& tracked) {
  return add_private(clone_unobserved(tracked.lock()));
}

void StorageTracker::add_producer(plan::NodeId call, RecordedOp recorded) {
  std::vector<ValueId>& inputs = trace_.calls[call].inputs;
  for (const Operand& operand : recorded.op.operands) {
    const ValueId value = operand.ref.value;
    if (value == kNone || std::ranges::count(inputs, value) > 0) {
      continue;
    }
    inputs.push_back(value);
    ValueState& state = values_[value];
    ++state.readers;
    if (!is_pinned(value)) {
      trace_.values[value].readers.push_back(call);
    } else if (state.tracked != nullptr) {
      update_hold(*state.tracked);
      watch(*state.tracked);
    }
  }
  for (const ValueId value : recorded.op.made) {
    trace_.values[value].producer = call;
  }
  producers_.resize(call + 1);
  producers_[call].wanted_results = static_cast<int>(recorded.op.made.size());
  producers_[call].op = std::make_unique<RecordedOp>(std::move(recorded));
}

void StorageTracker::pin_live_values() {
  std::vector<ValueId> pending;
  for (const TrackedStorage* tracked : in_use_) {
    if (!is_pinned(tracked->value)) {
      release_producer(std::exchange(trace_.values[tracked->value].producer, plan::Trace::kPinned),
                       pending);
    }
  }
  for (const ValueId value : pending) {
    release(value);
  }
  sweep(/*in_full=*/true);
}

void StorageTracker::start_pinned_values() {
  for (TrackedStorage* tracked : std::vector(in_use_)) {
    if (tracked->state == State::kInUse && !tracked->storage.expired() &&
        !is_pinned(tracked->value)) {
      release(start_value(*tracked));
    }
  }
}

void StorageTracker::before_write(TrackedStorage& tracked) {
  const auto needs_copy = [&] {
    return is_pinned_input(tracked.value) && !values_[tracked.value].copy;
  };
  if (needs_copy()) {
    verify(tracked);
  }
  if (needs_copy() && saves_ == 0 && tracked.lock().nbytes() > kLargestCopiedBytes) {
    pin_live_values();
  }
  if (needs_copy()) {
    keep_copy(tracked.value, clone_unobserved(tracked.lock()));
  }
  // A recomputed region may be watching too.
  tracked.watch.reset();
  StorageWatch::before_write(*tracked.storage._unsafe_get_target());
}

ValueId StorageTracker::start_value(TrackedStorage& tracked) {
  if (tracked.state != State::kExternal) {
    move_to(tracked, State::kInUse);
    on_event_(Event::Kind::kFree, tracked.value);
  } else if (trusts_refills_) {
    // A refill would not bring this write back.
    tracked.has_escaped = true;
  }
  values_[tracked.value].tracked = nullptr;
  tracked.watch.reset();
  const ValueId old = std::exchange(
      tracked.value, add_value(&tracked, counted_bytes(*tracked.storage._unsafe_get_target())));
  update_hold(tracked);
  return old;
}

/// Uses no recursion, as a chain of values can be as long as the step.
void StorageTracker::release(ValueId value) {
  for (std::vector<ValueId> pending{value}; !pending.empty();) {
    value = pending.back();
    pending.pop_back();
    ValueState& state = values_[value];
    if (state.readers > 0 || state.is_released) {
      continue;
    }
    if (state.tracked != nullptr) {
      // A recorded op may have been its only holder.
      update_hold(*state.tracked);
      if (state.tracked->state == State::kPinned) {
        move_to(*state.tracked, State::kInUse);
      }
      continue;
    }
    state.is_released = true;
    if (state.copy) {
      overhead_bytes_ -= counted_bytes(*std::exchange(state.copy, {}).unsafeGetStorageImpl());
    }
    if (!is_pinned(value)) {
      release_producer(trace_.values[value].producer, pending);
    }
  }
}

void StorageTracker::release_producer(plan::NodeId call, std::vector<ValueId>& pending) {
  if (--producers_[call].wanted_results == 0) {
    producers_[call].op.reset();
    for (const ValueId input : trace_.calls[call].inputs) {
      --values_[input].readers;
      pending.push_back(input);
    }
  }
}

/// Changes the state, and keeps the byte counts and the two lists in step with it.
void StorageTracker::move_to(TrackedStorage& tracked, State state) {
  const auto account = [&](int sign) -> std::vector<TrackedStorage*>* {
    const std::int64_t bytes = sign * trace_.values[tracked.value].bytes;
    evicted_bytes_ += tracked.state == State::kEvicted ? bytes : 0;
    overhead_bytes_ += tracked.state == State::kPinned ? bytes : 0;
    const bool is_evictable =
        tracked.state == State::kIdle && bytes != 0 && !is_pinned(tracked.value);
    return tracked.state == State::kInUse ? &in_use_ : is_evictable ? &idle_ : nullptr;
  };
  if (tracked.state == state) {
    return;
  }
  if (std::vector<TrackedStorage*>* list = account(-1)) {
    list->back()->list_index = tracked.list_index;
    (*list)[tracked.list_index] = list->back();
    list->pop_back();
  }
  tracked.state = state;
  if (std::vector<TrackedStorage*>* list = account(1)) {
    tracked.list_index = list->size();
    list->push_back(&tracked);
  }
}

void StorageTracker::update_hold(TrackedStorage& tracked) {
  if (!is_pinned_input(tracked.value)) {
    tracked.watch.reset();
    tracked.kept_memory = {};
  }
  const bool holds = tracked.saves > 0 || is_pinned_input(tracked.value);
  if (holds != static_cast<bool>(tracked.held)) {
    tracked.held = holds ? tracked.lock() : c10::Storage();
  }
}

/// Call when nobody but the tracker refers to a storage that this step allocated.
void StorageTracker::on_unreferenced(TrackedStorage& tracked) {
  if (tracked.held) {
    move_to(tracked, tracked.saves > 0 ? State::kIdle : State::kPinned);
    on_event_(Event::Kind::kIdle, tracked.value);
    return;
  }
  move_to(tracked, State::kFreed);
  by_storage_.erase(tracked.storage._unsafe_get_target());
  tracked.storage.reset();
  tracked.has_hook = false;
  values_[tracked.value].tracked = nullptr;
  release(tracked.value);
  on_event_(Event::Kind::kFree, tracked.value);
}

void StorageTracker::sweep(bool in_full) {
  sweep_credit_ += kSweptPerOp;
  if (!in_full && sweep_credit_ < in_use_.size()) {
    return;
  }
  sweep_credit_ = 0;
  for (std::size_t place = 0; place < in_use_.size();) {
    TrackedStorage& tracked = *in_use_[place];
    if (tracked.storage.use_count() > (tracked.held ? 1 : 0)) {
      ++place;
    } else {
      on_unreferenced(tracked);
    }
  }
}

void StorageTracker::save(TrackedStorage& tracked) {
  ++saves_;
  tracked.last_saved_at = std::ssize(trace_.calls);
  if (tracked.saves++ == 0) {
    tracked.first_saved_at = tracked.last_saved_at;
  }
  move_to(tracked, State::kInUse);
  update_hold(tracked);
}

void StorageTracker::unsave(TrackedStorage& tracked) {
  --saves_;
  if (--tracked.saves == 0) {
    update_hold(tracked);
    if (tracked.state != State::kInUse) {
      on_unreferenced(tracked);
    }
  }
}

c10::Storage StorageTracker::use(TrackedStorage& tracked) {
  move_to(tracked, State::kInUse);
  return tracked.held;
}

bool StorageTracker::evict(TrackedStorage& tracked) {
  check_hook(tracked);
  if (tracked.has_escaped) {
    return false;
  }
  move_to(tracked, State::kEvicted);
  by_storage_.erase(tracked.storage._unsafe_get_target());
  tracked.storage.reset();
  tracked.held = {};
  tracked.has_hook = false;
  return true;
}

void StorageTracker::restore(ValueId value, const c10::Storage& storage) {
  TrackedStorage* tracked = values_[value].tracked;
  if (tracked == nullptr || tracked->state != State::kEvicted) {
    return;
  }
  tracked->held = storage;
  tracked->storage = storage.getWeakStorageImpl();
  tracked->was_restored = true;
  by_storage_[storage.unsafeGetStorageImpl()] = tracked;
  move_to(*tracked, State::kIdle);
  enable_hook(*tracked);
}

bool StorageTracker::is_missing(ValueId value) const {
  const ValueState& state = values_[value];
  return !state.is_released && !state.copy &&
         (state.tracked == nullptr || state.tracked->storage.expired());
}

c10::Storage StorageTracker::contents(ValueId value) {
  TrackedStorage* tracked = values_[value].tracked;
  c10::Storage storage = tracked != nullptr ? tracked->lock() : c10::Storage();
  if (storage) {
    check_hook(*tracked);
    verify(*tracked);
    // Code may free a result by resizing its storage.
    const bool is_whole =
        counted_bytes(*storage.unsafeGetStorageImpl()) >= trace_.values[value].bytes;
    storage = is_whole ? storage : tracked->kept_memory;
    storage = values_[value].tracked != nullptr ? storage : c10::Storage();
  }
  storage = values_[value].copy ? values_[value].copy : storage;
  if (!storage && is_pinned(value)) {
    throw std::runtime_error(
        "the memory budget has evicted a saved tensor, and one that it was computed from has since "
        "been modified or freed, outside the budget's scope or with no op. Change it after "
        "backward, or use a clone of it. Under FSDP2, a block's backward must start from what the "
        "block returns.");
  }
  return storage;
}

std::int64_t StorageTracker::oldest_save() const {
  std::int64_t oldest = std::ssize(trace_.calls);
  for (const TrackedStorage& tracked : storages_) {
    oldest = tracked.saves > 0 ? std::min(oldest, tracked.first_saved_at) : oldest;
  }
  return oldest;
}

void StorageTracker::for_each_live(const std::function<void(const TrackedStorage&)>& visit) const {
  for (const auto& [storage, tracked] : by_storage_) {
    if (tracked->state != State::kExternal && !tracked->storage.expired()) {
      visit(*tracked);
    }
  }
}

}  // namespace refleet::detail
