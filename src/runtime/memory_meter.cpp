#include "runtime/memory_meter.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "runtime/cpu_meter.h"
#include "runtime/host_memory.h"

namespace refleet::detail {
namespace {

/// Reads the caching allocator's own statistics, and resets their peak.
class DeviceMeter final : public MemoryMeter {
 public:
  explicit DeviceMeter(c10::Device device)
      : allocator_(*c10::getDeviceAllocator(device.type())),
        index_(device.index()),
        base_(statistic().current) {
    allocator_.resetPeakStats(index_);
  }

  [[nodiscard]] std::int64_t live() const override { return statistic().current - base_; }
  [[nodiscard]] std::int64_t peak() const override {
    return std::max(earlier_peak_, statistic().peak - base_);
  }
  std::int64_t take_recent_peak() override {
    const std::int64_t recent = statistic().peak - base_;
    earlier_peak_ = std::max(earlier_peak_, recent);
    allocator_.resetPeakStats(index_);
    return recent;
  }

 private:
  [[nodiscard]] c10::CachingAllocator::Stat statistic() const {
    return allocator_.getDeviceStats(index_).requested_bytes.front();
  }

  c10::DeviceAllocator& allocator_;
  c10::DeviceIndex index_;
  std::int64_t base_;
  std::int64_t earlier_peak_ = 0;
};

}  // namespace

std::unique_ptr<MemoryMeter> MemoryMeter::start(c10::Device device, std::int64_t resident_bytes,
                                                std::shared_ptr<BlockPool> pool) {
  if (device.is_cpu()) {
    return start_cpu_meter(resident_bytes, std::move(pool));
  }
  return std::make_unique<DeviceMeter>(device);
}

std::int64_t available_memory(c10::Device device) {
  if (device.is_cpu()) {
    return available_host_memory();
  }
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto statistics = allocator.getDeviceStats(device.index());
  return static_cast<std::int64_t>(allocator.getMemoryInfo(device.index()).first) +
         statistics.reserved_bytes.front().current - statistics.allocated_bytes.front().current;
}

void synchronize(c10::Device device) {
  if (!device.is_cpu()) {
    c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
  }
}

}  // namespace refleet::detail
