// Tells when code asks for a storage's writable data pointer, as kernels outside the dispatcher do.
#pragma once

#include <c10/core/StorageImpl.h>

#include <memory>

namespace refleet::detail {

class DataAccessHook {
 public:
  virtual ~DataAccessHook() = default;
  /// Before the pointer is handed out. The storage is no longer armed.
  virtual void before_raw_access(c10::StorageImpl& storage) = 0;
};

/// Hears of this thread's accesses, if this torch can announce them. Null stops that.
void set_thread_data_access_hook(DataAccessHook* listener);
/// Hears of every thread's, until it is gone or `listens` is false.
void set_global_data_access_hook(const std::shared_ptr<DataAccessHook>& listener, bool listens);
bool supports_data_access_hooks();

/// False if the storage cannot be watched, as a lazy clone cannot. An access disarms it.
bool enable_data_access_hook(c10::StorageImpl& storage);
/// Returns whether it was still armed.
bool disable_data_access_hook(c10::StorageImpl& storage);
bool has_data_access_hook(const c10::StorageImpl& storage);

}  // namespace refleet::detail
