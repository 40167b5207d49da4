#pragma once

#include <cstdint>
#include <memory>

#include "runtime/memory_meter.h"

namespace refleet::detail {

/// Reads the caching allocator's running totals, and never resets its statistics.
std::unique_ptr<MemoryMeter> start_device_meter(c10::Device device, std::int64_t resident_bytes);

std::int64_t available_device_memory(c10::Device device);

}  // namespace refleet::detail
