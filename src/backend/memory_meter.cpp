#include "backend/memory_meter.h"

#include <utility>

#include "backend/cpu/cpu_meter.h"
#include "backend/cpu/host_memory.h"
#include "backend/cuda/device_meter.h"

namespace refleet::detail {

std::unique_ptr<MemoryMeter> MemoryMeter::start(c10::Device device, std::int64_t resident_bytes,
                                                std::shared_ptr<BlockPool> pool) {
  if (device.is_cpu()) {
    return start_cpu_meter(resident_bytes, std::move(pool));
  }
  return start_device_meter(device, resident_bytes);
}

std::int64_t available_memory(c10::Device device) {
  return device.is_cpu() ? available_host_memory() : available_device_memory(device);
}

}  // namespace refleet::detail
