#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

#include <cstdint>

namespace refleet::simulated {

/// New and freed blocks are poisoned in the order of the stream that they were allocated on.
c10::DeviceAllocator& device_allocator();

/// The most that may be reserved. Returns what it was.
std::int64_t exchange_capacity(std::int64_t bytes);

/// Keeps the contents that fit.
void resize_storage(const c10::Storage& storage, std::size_t bytes);

}  // namespace refleet::simulated
