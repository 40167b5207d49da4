#include "interop/tensor/data_access_hook.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_lazy_clone_ops.h>
#include <c10/core/impl/COW.h>
#include <torch/library.h>
#include <torch/version.h>

#include <mutex>
#include <vector>

namespace refleet::detail {
namespace {

thread_local DataAccessHook* thread_access_hook = nullptr;

struct GlobalAccessHooks {
  std::mutex mutex;
  std::vector<std::weak_ptr<DataAccessHook>> all;
};

/// Never destroyed, since a storage that has a hook may be written during exit.
GlobalAccessHooks& global_access_hooks() {
  static GlobalAccessHooks& listeners = *new GlobalAccessHooks();
  return listeners;
}

bool is_lazy_clone(const c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

}  // namespace

void set_thread_data_access_hook(DataAccessHook* listener) {
  thread_access_hook = listener;
}

void set_global_data_access_hook(const std::shared_ptr<DataAccessHook>& listener, bool listens) {
  const std::scoped_lock lock(global_access_hooks().mutex);
  std::erase_if(global_access_hooks().all, [&](const auto& other) {
    return other.expired() || (!other.owner_before(listener) && !listener.owner_before(other));
  });
  if (listens) {
    global_access_hooks().all.push_back(listener);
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
      if (DataAccessHook* listener = thread_access_hook) {
        listener->before_raw_access(*accessed);
      }
      std::unique_lock listing(global_access_hooks().mutex);
      const std::vector<std::weak_ptr<DataAccessHook>> others = global_access_hooks().all;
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

void disable_data_access_hook(c10::StorageImpl& storage) {
  if (has_data_access_hook(storage)) {
    storage.clear_materializer();
  }
}

namespace {

/// A lazy clone needs the storage's one hook for itself, so it counts as an access, which ends
/// ours.
at::Tensor lazy_clone_after_access(c10::DispatchKeySet keys, const at::Tensor& tensor) {
  if (tensor.has_storage() && has_data_access_hook(*tensor.storage().unsafeGetStorageImpl())) {
    tensor.storage().mutable_data();
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  return at::_ops::_lazy_clone::redispatch(keys & kBelow, tensor);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as torch's own registrations
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("_lazy_clone", TORCH_FN(lazy_clone_after_access));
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

void disable_data_access_hook(c10::StorageImpl& storage) {
  storage.mutable_data_ptr();
}

#endif

void forbid_data_access(c10::StorageImpl& storage, const std::string& message) {
  // Despite its name, this keeps the data.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

// An explicit instantiation may name a private member.
template <bool c10::StorageImpl::* Flag>
struct DataAccessFlag {
  friend bool& data_access_flag(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct DataAccessFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// These versions have no call that undoes it.
void allow_data_access(c10::StorageImpl& storage) {
  data_access_flag(storage) = false;
  storage.get_extra_meta().custom_data_ptr_error_msg_.reset();
}
#else
void allow_data_access(c10::StorageImpl& storage) {
  storage.clear_data_ptr_access_error_msg_();
}
#endif

}  // namespace refleet::detail
