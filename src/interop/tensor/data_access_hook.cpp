#include "interop/tensor/data_access_hook.h"

#include <c10/core/impl/COW.h>

#include <mutex>
#include <vector>

namespace refleet::detail {
namespace {

DataAccessHook*& thread_listener() {
  thread_local DataAccessHook* listener = nullptr;
  return listener;
}

struct Listeners {
  std::mutex mutex;
  std::vector<std::weak_ptr<DataAccessHook>> all;
};

Listeners& process_listeners() {
  static Listeners listeners;
  return listeners;
}

bool is_lazy_clone(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

}  // namespace

void set_thread_data_access_hook(DataAccessHook* listener) {
  thread_listener() = listener;
}

void set_global_data_access_hook(const std::shared_ptr<DataAccessHook>& listener, bool listens) {
  const std::scoped_lock lock(process_listeners().mutex);
  std::erase_if(process_listeners().all, [&](const auto& other) {
    return other.expired() || (!other.owner_before(listener) && !listener.owner_before(other));
  });
  if (listens) {
    process_listeners().all.push_back(listener);
  }
}

#if __has_include(<c10/core/StorageMaterializer.h>)

bool supports_data_access_hooks() {
  return true;
}

bool enable_data_access_hook(c10::StorageImpl& storage) {
  // Threads may share a frozen model, and torch refuses a second hook.
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (!storage.has_materializer()) {
    storage.set_materializer([](c10::StorageImpl* accessed) {
      accessed->clear_materializer();
      if (DataAccessHook* listener = thread_listener()) {
        listener->before_raw_access(*accessed);
      }
      std::unique_lock listing(process_listeners().mutex);
      const std::vector<std::weak_ptr<DataAccessHook>> others = process_listeners().all;
      listing.unlock();
      for (const std::weak_ptr<DataAccessHook>& other : others) {
        if (const std::shared_ptr<DataAccessHook> listener = other.lock()) {
          listener->before_raw_access(*accessed);
        }
      }
    });
  }
  return !is_lazy_clone(storage);
}

bool has_data_access_hook(const c10::StorageImpl& storage) {
  return storage.has_materializer() && !is_lazy_clone(storage);
}

bool disable_data_access_hook(c10::StorageImpl& storage) {
  const bool was_armed = has_data_access_hook(storage);
  if (was_armed) {
    storage.clear_materializer();
  }
  return was_armed;
}

#else

// With no hook to use, the storage becomes copy-on-write with no other owner. An access then ends
// that state, and copies nothing.

bool supports_data_access_hooks() {
  return false;
}

bool enable_data_access_hook(c10::StorageImpl& storage) {
  return !is_lazy_clone(storage) && c10::impl::cow::lazy_clone_storage(storage);
}

bool has_data_access_hook(const c10::StorageImpl& storage) {
  return is_lazy_clone(storage);
}

bool disable_data_access_hook(c10::StorageImpl& storage) {
  const bool was_armed = is_lazy_clone(storage);
  storage.mutable_data_ptr();
  return was_armed;
}

#endif

}  // namespace refleet::detail
