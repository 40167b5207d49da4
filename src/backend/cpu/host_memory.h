// The process's memory as the operating system sees it: what is available, and what is resident.
#pragma once

#include <cstdint>

namespace refleet::detail {

/// The least of what the machine, the process's control groups and its resource limits have free.
std::int64_t available_host_memory();

/// Has the C library give its free pages back, unless the user has set its trim threshold.
void trim_heap();
/// The same, if the process has grown by some megabytes since this last did so.
void trim_heap_if_grown();

/// Whether the user has told glibc to keep this much freed memory, and to map no block by itself.
bool heap_keeps(std::int64_t bytes);

/// Keeps resident memory near live memory. glibc holds on to freed blocks of up to 32 MiB, and
/// under a step's mix of sizes those holes alone can pass a budget. Giving them back costs page
/// faults later, so it is done only when a new block would grow the process past the limit, and
/// never if the user has set glibc's trim threshold.
class ResidentLimit {
 public:
  explicit ResidentLimit(std::int64_t bytes) : limit_(bytes) {}

  /// Called with a new block before it is touched. `live` and `peak` already include it.
  void admit(void* block, std::int64_t bytes, std::int64_t live, std::int64_t peak);

 private:
  std::int64_t limit_;
  std::int64_t resident_at_start_ = 0;
};

}  // namespace refleet::detail
