// Pinned host memory for the simulated device.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

namespace refleet::simulated {

/// Registers the allocator of pinned memory, and returns it.
c10::Allocator& pinned_allocator();

bool is_pinned(const void* address);

/// Keeps a pinned block from being poisoned before the current stream's queued work has run. As
/// on CUDA, it does nothing for a storage that borrows the middle of a block.
void record_pinned_use(const c10::Storage& storage);

}  // namespace refleet::simulated
