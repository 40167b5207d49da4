// Measures how many bytes tensors take on a device, by counting at the device's allocator.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>

#include "base/sizes.h"

namespace refleet::detail {

/// May supply the memory for the CPU blocks that a meter's own thread allocates.
class BlockPool {
 public:
  struct Lease {
    /// If null, the block is allocated as usual.
    void* data = nullptr;
    std::int64_t number = -1;
  };

  virtual ~BlockPool() = default;
  virtual Lease lease(std::int64_t bytes) = 0;
  /// May be called from any thread, also after the meter is gone.
  virtual void release(const Lease& lease) = 0;
};

/// Gets a chance to free memory before each block that a meter will count.
class Reclaimer {
 public:
  virtual ~Reclaimer() = default;
  /// May be called from any thread, and must call `allocate` once.
  virtual void before_allocation(std::int64_t bytes, c10::function_ref<void()> allocate) = 0;
};

/// Counts the bytes allocated on a device since the meter was made and not yet freed. On the CPU it
/// counts this thread and its kernels' workers; on a device, every thread. Meters may nest.
class MemoryMeter {
 public:
  /// Memory that the C library or a device's allocator holds free goes back to the system when it
  /// would take the process well past `resident_bytes`, or past the meter's peak if that is higher.
  static std::unique_ptr<MemoryMeter> start(c10::Device device, std::int64_t resident_bytes,
                                            std::shared_ptr<BlockPool> pool = nullptr);

  virtual ~MemoryMeter() = default;
  [[nodiscard]] virtual std::int64_t live() const = 0;
  [[nodiscard]] virtual std::int64_t peak() const = 0;
  /// The peak since this was last called, plus a margin for what depends on threads' timing.
  virtual std::int64_t take_recent_peak() = 0;
  /// Call after each op. A device's meter assumes that everything allocated between two calls was
  /// live at once.
  virtual void look() {}

  /// These three work only on the CPU. Call announce_to() before any allocation.
  virtual void announce_to(const std::shared_ptr<Reclaimer>& /*reclaimer*/) {}
  /// A paused meter counts only what is freed. It may resume on another thread.
  virtual void pause() {}
  virtual void resume() {}
};

/// What the device, or this process's share of the machine, has free.
std::int64_t available_memory(c10::Device device);

/// Sets where to ask what share of a device its allocator may use. Only Python can ask torch that.
void set_memory_fraction_source(double (*source)(c10::Device));

}  // namespace refleet::detail
