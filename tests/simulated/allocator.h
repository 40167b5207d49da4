// The simulated device's allocator, which counts and caches as CUDA's does.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include <cstdint>

namespace refleet::simulated {

/// New and freed blocks are poisoned in the order of the stream that they were allocated on.
c10::DeviceAllocator& device_allocator();

/// Sets the most bytes that may be reserved, and returns the previous limit.
std::int64_t exchange_capacity(std::int64_t bytes);

/// Resizes a storage, and keeps the contents that fit.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

}  // namespace refleet::simulated
