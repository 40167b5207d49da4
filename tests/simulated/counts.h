// What the simulated device has done so far, for tests and benchmarks to read.
#pragma once

#include <cstdint>

namespace refleet::simulated {

/// Running totals. simulated_device.py mirrors the layout.
struct Counts {
  std::int64_t launches = 0;
  /// The FLOPs of matrix products, convolutions and attention.
  std::int64_t flops = 0;
  /// Bytes that all other kernels read and write.
  std::int64_t traffic = 0;
  /// The time of all launches, by the simulated clock.
  std::int64_t nanoseconds = 0;
  /// Times that the host has waited for the device.
  std::int64_t waits = 0;
  /// Errors in queued work. On a GPU they are assertions, which end the process's use of it.
  std::int64_t faults = 0;
};

/// Hold lock_device() while using these.
inline Counts counts;

}  // namespace refleet::simulated
