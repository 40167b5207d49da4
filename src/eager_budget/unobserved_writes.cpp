// The part of StorageTracker that handles writes which no observed op declares: through a raw data
// pointer, or between two scopes of the budget. A replay on such data would give wrong gradients.
// Hooks announce an access beforehand; versions and checksums detect one afterwards.
#include <string_view>
#include <utility>

#include "eager_budget/storage_tracker.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {
namespace {

std::size_t checksum_of(const c10::Storage& storage) {
  const UnobservedScope unobserved;
  const at::Tensor bytes = as_bytes(storage).cpu();
  return std::hash<std::string_view>()(
      {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

/// A checksum of a device's own memory would need a copy to the host at every step.
bool is_worth_a_checksum(const c10::Storage& storage) {
  return !storage.resizable() || (!supports_data_access_hooks() && storage.device().is_cpu());
}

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

void StorageTracker::before_raw_access(TrackedStorage& tracked) {
  const c10::Storage storage = tracked.lock();
  if (is_paused_ && tracked.state == State::kExternal && storage.nbytes() > kLargestCopiedBytes) {
    tracked.has_hook = tracked.is_verified = false;
    if (!tracked.checksum && values_[tracked.value].readers > 0) {
      tracked.checksum = checksum_of(storage);
    }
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
  const bool wants_hook = tracked.state != State::kExternal ||
                          (supports_data_access_hooks() && (is_paused_ || !tracked.is_trainable));
  if (tracked.has_hook || tracked.has_escaped || !wants_hook || tracked.storage.expired()) {
    return;
  }
  tracked.has_hook = enable_data_access_hook(*tracked.storage._unsafe_get_target());
  if (!tracked.has_hook && tracked.state != State::kExternal) {
    mark_escaped(tracked, /*may_have_changed=*/false);
  }
}

void StorageTracker::take_checksum_if_needed(TrackedStorage& tracked) {
  if (!tracked.checksum && !tracked.is_trainable && is_worth_a_checksum(tracked.held)) {
    tracked.checksum = checksum_of(tracked.held);
  }
  tracked.is_verified = false;
}

void StorageTracker::verify_checksum(TrackedStorage& tracked) {
  if (!tracked.checksum || tracked.is_verified) {
    return;
  }
  tracked.is_verified = !is_paused_;
  if (checksum_of(tracked.lock()) != tracked.checksum) {
    mark_escaped(tracked, /*may_have_changed=*/true);
  }
}

void StorageTracker::pause() {
  sweep(/*in_full=*/true);
  is_paused_ = true;
  for (TrackedStorage& tracked : storages_) {
    tracked.paused_version = version_of(tracked);
    tracked.is_verified = false;
    if (tracked.held) {
      enable_hook(tracked);
    }
    // This torch cannot announce an access, so assume one.
    if (tracked.held && tracked.state == State::kExternal && !supports_data_access_hooks() &&
        (tracked.held.nbytes() <= kLargestCopiedBytes || is_worth_a_checksum(tracked.held))) {
      before_raw_access(tracked);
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
    }
  }
}

}  // namespace refleet::detail
