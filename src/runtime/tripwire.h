// Tells when code asks for a storage's writable data pointer, as kernels outside the dispatcher do.
#pragma once

#include <c10/core/StorageImpl.h>

#include <memory>

namespace refleet::detail {

class TripwireListener {
 public:
  virtual ~TripwireListener() = default;
  /// Before the pointer is handed out. The storage is no longer armed.
  virtual void before_raw_access(c10::StorageImpl& storage) = 0;
};

/// Hears of this thread's accesses, if this torch can announce them. Null stops that.
void listen_to_tripwires(TripwireListener* listener);
/// Hears of every thread's, until it is gone or `listens` is false.
void listen_to_all_tripwires(const std::shared_ptr<TripwireListener>& listener, bool listens);
bool tripwires_are_announced();

/// False if the storage cannot be watched, as a lazy clone cannot. An access disarms it.
bool arm_tripwire(c10::StorageImpl& storage);
/// Returns whether it was still armed.
bool disarm_tripwire(c10::StorageImpl& storage);
bool is_tripwire_armed(const c10::StorageImpl& storage);

}  // namespace refleet::detail
