// Notices or forbids requests for a storage's data pointer, which is how code outside the
// dispatcher (NumPy, a hand-bound kernel) reads and writes tensors with no op.
#pragma once

#include <c10/core/StorageImpl.h>

#include <memory>
#include <string>

namespace refleet::detail {

class DataAccessHook {
 public:
  virtual ~DataAccessHook() = default;
  /// Called before a writable pointer is handed out. The storage's hook is disabled by then.
  virtual void before_raw_access(c10::StorageImpl& storage) = 0;
};

/// Sets who is told of this thread's accesses, if this torch can announce them. Null stops that.
void set_thread_data_access_hook(DataAccessHook* listener);
/// Tells `listener` of every thread's accesses, until it is gone or `listens` is false.
void set_global_data_access_hook(const std::shared_ptr<DataAccessHook>& listener, bool listens);
bool supports_data_access_hooks();

/// Returns false if the storage cannot have a hook, as a lazy clone cannot. An access disables it.
bool enable_data_access_hook(c10::StorageImpl& storage);
void disable_data_access_hook(c10::StorageImpl& storage);
bool has_data_access_hook(const c10::StorageImpl& storage);

/// Makes requests for the storage's data pointer throw an error with `message`, until allowed.
void forbid_data_access(c10::StorageImpl& storage, const std::string& message);
void allow_data_access(c10::StorageImpl& storage);
/// The private flag that forbids access. Clearing it for a moment keeps the message.
bool& data_access_flag(c10::StorageImpl& storage);

}  // namespace refleet::detail
