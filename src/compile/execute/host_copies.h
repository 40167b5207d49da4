// Waits for a run's asynchronous copies to and from pinned memory. The step's own synchronize()
// calls are not ops, so a program lacks them.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/Storage.h>

#include <span>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// `storages` holds the run's storage for each value.
class HostCopies {
 public:
  explicit HostCopies(const Program& program) : program_(program) {}
  HostCopies(const HostCopies&) = delete;
  HostCopies& operator=(const HostCopies&) = delete;
  ~HostCopies();

  /// Waits for the copies that fill what the op uses.
  void before(const Op& op, std::span<const c10::Storage> storages);
  /// Notes the pinned memory that the device may still be using for the op.
  void after(const Op& op, std::span<const c10::Storage> storages);
  /// Afterwards the caller may read, overwrite and free any of that memory.
  void finish();

 private:
  struct Copy {
    /// Held, so that nothing reuses it meanwhile. torch's own tracking misses slices.
    c10::Storage pinned;
    /// The copy writes the pinned memory, and does not just read it.
    bool is_filled;
    c10::Event end;
  };

  [[nodiscard]] c10::Device device_of(const Op& op) const;

  const Program& program_;
  std::vector<Copy> pending_;
};

}  // namespace refleet::detail
