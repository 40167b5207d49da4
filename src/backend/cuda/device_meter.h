#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "backend/memory_meter.h"

namespace refleet::detail {

/// Reads the caching allocator's running totals, and never resets its statistics.
std::unique_ptr<MemoryMeter> start_device_meter(c10::Device device, std::int64_t resident_bytes);

std::int64_t available_device_memory(c10::Device device);

/// Gives the allocator's free segments back if they and a new block could pass the limit together.
void release_cached_segments_for(c10::Device device, std::int64_t bytes, std::int64_t limit);

/// Call before a step. Unless the allocator has cached about as much, or if `always`, it
/// replaces its free segments with these, which grow in size. Blocks that are cut from one segment
/// join again when freed, so little more is ever reserved.
void reserve_device_memory(c10::Device device, std::span<const std::int64_t> segments, bool always);

}  // namespace refleet::detail
