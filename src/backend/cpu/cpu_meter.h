#pragma once

#include <cstdint>
#include <memory>

#include "backend/memory_meter.h"

namespace refleet::detail {

/// Puts a counting allocator in front of torch's CPU allocator for as long as any meter lives.
std::unique_ptr<MemoryMeter> start_cpu_meter(std::int64_t resident_bytes,
                                             std::shared_ptr<BlockPool> pool);

}  // namespace refleet::detail
