// The CPU's memory meter. While any meter lives, a counting allocator sits in front of torch's.
#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/host_memory.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kLargestPerThreadBytes = 4096;

/// One meter's counters. Each block shares them, since it may be freed after the meter is gone.
struct MeterState {
  MeterState(std::int64_t resident_bytes, std::shared_ptr<BlockPool> own_pool)
      : resident(resident_bytes), pool(std::move(own_pool)) {}

  std::atomic<std::int64_t> live = 0;
  std::atomic<std::int64_t> peak = 0;
  std::atomic<std::int64_t> recent_peak = 0;
  ResidentLimit resident;
  std::shared_ptr<BlockPool> pool;
  std::weak_ptr<Reclaimer> reclaimer;
};

std::shared_ptr<MeterState>& current_meter() {
  thread_local std::shared_ptr<MeterState> meter;
  return meter;
}

/// Sizes are kept in a table beside the blocks, because oneDNN needs a block's context to be its
/// data pointer, and frees it through whichever allocator is in place by then.
class CountingAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: tensors may be freed during exit.
  static CountingAllocator& instance() {
    static auto& allocator = *std::make_unique<CountingAllocator>().release();
    return allocator;
  }

  void open(std::shared_ptr<MeterState> meter) {
    const std::scoped_lock lock(mutex_);
    if (meters_.empty() && c10::GetCPUAllocator() != this) {
      inner_ = c10::GetCPUAllocator();
      install(this);
    }
    meters_.push_back(std::move(meter));
  }

  void close(const std::shared_ptr<MeterState>& meter) {
    const std::scoped_lock lock(mutex_);
    std::erase(meters_, meter);
    if (meters_.empty() && c10::GetCPUAllocator() == this) {
      install(inner_);
    }
  }

  c10::DataPtr allocate(std::size_t size) override {
    std::shared_ptr<MeterState> meter = current_meter();
    if (!meter && at::in_parallel_region()) {
      const std::scoped_lock lock(mutex_);
      meter = meters_.empty() ? nullptr : meters_.back();
    }
    const std::shared_ptr<Reclaimer> reclaimer = meter ? meter->reclaimer.lock() : nullptr;
    if (!reclaimer) {
      return allocate_for(std::move(meter), size);
    }
    c10::DataPtr block;
    reclaimer->before_allocation(static_cast<std::int64_t>(size),
                                 [&] { block = allocate_for(std::move(meter), size); });
    return block;
  }

  c10::DataPtr allocate_for(std::shared_ptr<MeterState> meter, std::size_t size) {
    const auto bytes = static_cast<std::int64_t>(size);
    const BlockPool::Lease lease =
        may_lease(meter) ? meter->pool->lease(bytes) : BlockPool::Lease();
    c10::DataPtr inner =
        lease.data != nullptr ? profiled(lease.data, size) : inner_.load()->allocate(size);
    void* data = inner.get();
    if (data == nullptr) {
      return inner;
    }
    const std::scoped_lock lock(mutex_);
    if (meter) {
      const std::int64_t live = meter->live += bytes;
      meter->peak = std::max<std::int64_t>(meter->peak, live);
      // On another run, all of a kernel's threads may hold such a block at once.
      const bool is_per_thread = bytes <= kLargestPerThreadBytes && at::in_parallel_region();
      const std::int64_t others = is_per_thread ? 2 * bytes * (at::get_num_threads() - 1) : 0;
      meter->recent_peak = std::max<std::int64_t>(meter->recent_peak, live + others);
      if (lease.data == nullptr) {
        meter->resident.admit(data, bytes, live, meter->peak);
      }
    }
    const c10::DeleterFnPtr deleter = inner.get_deleter();
    blocks_[data] = {.context = inner.release_context(),
                     .deleter = deleter,
                     .bytes = bytes,
                     .lease = lease,
                     .meter = std::move(meter)};
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, std::size_t count) const override {
    default_copy_data(target, source, count);
  }

 private:
  struct Block {
    void* context = nullptr;
    c10::DeleterFnPtr deleter = nullptr;
    std::int64_t bytes = 0;
    BlockPool::Lease lease;
    std::shared_ptr<MeterState> meter;
  };

  /// Within a kernel's loop, the order of blocks would depend on the threads' timing. A user's own
  /// allocator must see every block.
  [[nodiscard]] bool may_lease(const std::shared_ptr<MeterState>& meter) const {
    return meter && meter->pool && !at::in_parallel_region() &&
           inner_ == c10::GetDefaultCPUAllocator();
  }

  /// torch's profiler learns of a block from its allocator.
  static c10::DataPtr profiled(void* data, std::size_t size) {
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, [](void* block) { c10::profiledCPUMemoryReporter().Delete(block); },
            c10::kCPU};
  }

  static void release(void* data) {
    CountingAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    const auto entry = self.blocks_.extract(data);
    lock.unlock();
    if (entry.empty()) {
      self.inner_.load()->raw_deallocate(data);
      return;
    }
    const Block& block = entry.mapped();
    if (block.meter) {
      block.meter->live -= block.bytes;
    }
    block.deleter(block.context);
    if (block.lease.number >= 0) {
      block.meter->pool->release(block.lease);
    }
  }

  /// At the lowest priority that takes effect, so that others can still install theirs.
  static void install(c10::Allocator* allocator) {
    for (int priority = 0; priority <= UINT8_MAX && c10::GetCPUAllocator() != allocator;
         ++priority) {
      c10::SetCPUAllocator(allocator, priority);
    }
  }

  std::mutex mutex_;
  std::atomic<c10::Allocator*> inner_ = nullptr;
  std::unordered_map<void*, Block> blocks_;
  std::vector<std::shared_ptr<MeterState>> meters_;
};

class CpuMeter final : public MemoryMeter {
 public:
  CpuMeter(std::int64_t resident_bytes, std::shared_ptr<BlockPool> pool)
      : state_(std::make_shared<MeterState>(resident_bytes, std::move(pool))) {
    resume();
  }
  CpuMeter(const CpuMeter&) = delete;
  CpuMeter& operator=(const CpuMeter&) = delete;
  ~CpuMeter() override { pause(); }

  void announce_to(const std::shared_ptr<Reclaimer>& reclaimer) override {
    state_->reclaimer = reclaimer;
  }

  void resume() override {
    if (!std::exchange(is_counting_, true)) {
      outer_ = std::exchange(current_meter(), state_);
      CountingAllocator::instance().open(state_);
    }
  }

  void pause() override {
    if (!std::exchange(is_counting_, false)) {
      return;
    }
    CountingAllocator::instance().close(state_);
    if (outer_) {
      outer_->peak = std::max<std::int64_t>(outer_->peak, outer_->live + state_->peak);
    }
    current_meter() = std::move(outer_);
  }

  [[nodiscard]] std::int64_t live() const override { return state_->live; }
  [[nodiscard]] std::int64_t peak() const override { return state_->peak; }
  std::int64_t take_recent_peak() override { return state_->recent_peak.exchange(live()); }

 private:
  std::shared_ptr<MeterState> state_;
  std::shared_ptr<MeterState> outer_;
  bool is_counting_ = false;
};

}  // namespace

std::unique_ptr<MemoryMeter> CpuBackend::start_meter(c10::Device /*device*/,
                                                     std::int64_t resident_bytes,
                                                     std::shared_ptr<BlockPool> pool) const {
  return std::make_unique<CpuMeter>(resident_bytes, std::move(pool));
}

}  // namespace refleet::detail
