// The part of StorageTracker that handles writes which no observed op declares: through a raw data
// pointer, or between two scopes of the budget. A replay on such data would give wrong gradients.
// Hooks announce an access beforehand; versions and watches detect one afterwards.
#include <algorithm>
#include <utility>

#include "eager_budget/storage_tracker.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {
namespace {

std::uint32_t version_of(const TrackedStorage& tracked) {
  return tracked.counter.enabled() ? tracked.counter.current_version() : 0;
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): a hooked storage has its data
StorageTracker::~StorageTracker() {
  for (const TrackedStorage& tracked : storages_) {
    if (const c10::Storage storage = tracked.has_hook ? tracked.lock() : c10::Storage()) {
      disable_data_access_hook(*storage.unsafeGetStorageImpl());
    }
  }
}

/// Pins the contents from now on. If they `may_have_changed`, it is too late to copy the old value.
void StorageTracker::mark_escaped(TrackedStorage& tracked, bool may_have_changed) {
  const c10::Storage storage = tracked.lock();
  if (!storage || (tracked.has_escaped && !may_have_changed)) {
    return;
  }
  if (std::exchange(tracked.has_hook, false)) {
    disable_data_access_hook(*storage.unsafeGetStorageImpl());
  }
  tracked.has_escaped = true;
  if (!may_have_changed) {
    before_write(tracked);
  }
  release(start_value(tracked));
}

bool StorageTracker::is_being_refilled(const TrackedStorage& tracked) const {
  return trusts_refills_ && tracked.state == State::kExternal && tracked.watch &&
         tracked.watch->is_resized();
}

std::int64_t StorageTracker::count_freed_inputs() const {
  return std::ranges::count_if(storages_, [](const TrackedStorage& tracked) {
    return tracked.state == State::kExternal && tracked.held && tracked.held.nbytes() == 0;
  });
}

void StorageTracker::keep_memory_of(ValueId value) {
  TrackedStorage* tracked = values_[value].tracked;
  if (tracked != nullptr && tracked->state == State::kExternal && is_pinned_input(value) &&
      tracked->held.resizable() && tracked->held.nbytes() > 0) {
    tracked->kept_memory = second_owner_of(tracked->held);
  }
}

void StorageTracker::before_raw_access(TrackedStorage& tracked) {
  const c10::Storage storage = tracked.lock();
  if (is_being_refilled(tracked) || (is_refilling_ && tracked.state == State::kExternal) ||
      ((is_paused_ || tracked.is_trainable) && tracked.state == State::kExternal &&
       storage.nbytes() > kLargestCopiedBytes)) {
    // Its watch will tell whether this was a write.
    tracked.has_hook = tracked.is_verified = false;
  } else {
    mark_escaped(tracked, /*may_have_changed=*/false);
  }
}

void StorageTracker::before_unobserved_writes() {
  for (TrackedStorage& tracked : storages_) {
    if (tracked.state == State::kExternal && !tracked.is_weight &&
        values_[tracked.value].readers > 0 && tracked.held && tracked.held.device() == device_) {
      const c10::Storage keep_alive = tracked.held;
      before_write(tracked);
      release(start_value(tracked));
    }
  }
}

/// Notices an access that has removed the hook without calling us. External storages are exempt,
/// since another thread's budget may have removed their hook.
void StorageTracker::check_hook(TrackedStorage& tracked) {
  if (tracked.has_hook && tracked.state != State::kExternal && !tracked.storage.expired() &&
      !has_data_access_hook(*tracked.storage._unsafe_get_target())) {
    mark_escaped(tracked, /*may_have_changed=*/true);
  }
}

void StorageTracker::disable_hook(TrackedStorage& tracked) {
  check_hook(tracked);
  if (std::exchange(tracked.has_hook, false)) {
    disable_data_access_hook(*tracked.storage._unsafe_get_target());
  }
}

void StorageTracker::enable_hook(TrackedStorage& tracked) {
  const bool wants_hook = tracked.state != State::kExternal || supports_data_access_hooks();
  if (tracked.has_hook || tracked.has_escaped || !wants_hook || tracked.storage.expired()) {
    return;
  }
  tracked.has_hook = enable_data_access_hook(*tracked.storage._unsafe_get_target());
  if (!tracked.has_hook && tracked.state != State::kExternal) {
    mark_escaped(tracked, /*may_have_changed=*/false);
  }
}

void StorageTracker::watch(TrackedStorage& tracked) {
  if (!tracked.watch) {
    // The hook is ours, so that it stays when the watch ends.
    enable_hook(tracked);
    if (const c10::Storage storage = tracked.lock()) {
      tracked.watch =
          StorageWatch::start(storage, {.end = static_cast<std::int64_t>(storage.nbytes())});
    }
  }
  tracked.is_verified = false;
}

void StorageTracker::verify(TrackedStorage& tracked) {
  if (is_being_refilled(tracked)) {
    if (tracked.lock().nbytes() > 0) {
      tracked.watch.reset();
      watch(tracked);
    }
    return;
  }
  if (!tracked.watch || (tracked.is_verified && !tracked.watch->is_resized())) {
    return;
  }
  tracked.is_verified = !is_paused_ && tracked.watch->has_checksum();
  if (tracked.watch->change() != StorageWatch::Change::kNone) {
    mark_escaped(tracked, /*may_have_changed=*/true);
  }
}

void StorageTracker::pause(bool listens) {
  sweep(/*in_full=*/true);
  is_paused_ = true;
  for (TrackedStorage& tracked : storages_) {
    tracked.paused_version = version_of(tracked);
    tracked.is_verified = false;
    if (tracked.held) {
      enable_hook(tracked);
    }
    // This torch cannot announce an access, so assume one.
    if (tracked.held && tracked.state == State::kExternal && !supports_data_access_hooks()) {
      before_raw_access(tracked);
    }
    if (!listens && tracked.watch && !tracked.watch->has_checksum()) {
      tracked.watch.reset();
    }
  }
}

void StorageTracker::check_versions() {
  for (TrackedStorage& tracked : storages_) {
    if (std::exchange(tracked.paused_version, version_of(tracked)) != version_of(tracked)) {
      mark_escaped(tracked, /*may_have_changed=*/true);
    }
  }
}

void StorageTracker::resume() {
  check_versions();
  is_paused_ = false;
  for (TrackedStorage& tracked : storages_) {
    if (const c10::Storage keep_alive = tracked.lock()) {
      disable_hook(tracked);
      enable_hook(tracked);
      if (is_pinned_input(tracked.value)) {
        watch(tracked);
      }
    }
  }
}

}  // namespace refleet::detail
