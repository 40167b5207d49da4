#include "simulated/pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "simulated/memory.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

class PinnedAllocator final : public at::HostAllocator {
 public:
  static PinnedAllocator& instance() {
    static auto& allocator = *std::make_unique<PinnedAllocator>().release();
    return allocator;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, nullptr, &deallocate, c10::kCPU};
    }
    const auto lock = lock_device();
    const std::shared_ptr<Memory> memory = Memory::make(bytes);
    memory->poison();
    const std::size_t rounded = std::bit_ceil(bytes);
    blocks_[memory->data()] = {.memory = memory, .rounded_bytes = rounded};
    stats_.allocated_bytes.increase(rounded);
    return {memory->data(), memory->data(), &deallocate, c10::kCPU};
  }

  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }

  bool record_event(void* data, void* /*context*/, c10::Stream stream) override {
    return record(data, stream.id());
  }

  void empty_cache() override {}

  at::HostStats get_stats() override {
    const auto lock = lock_device();
    return stats_;
  }

  void reset_accumulated_stats() override {
    const auto lock = lock_device();
    stats_.allocated_bytes.reset_accumulated();
  }

  void reset_peak_stats() override {
    const auto lock = lock_device();
    stats_.allocated_bytes.reset_peak();
  }

  bool record(const void* data, c10::StreamId stream) {
    const auto lock = lock_device();
    const auto block = blocks_.find(data);
    if (block != blocks_.end()) {
      block->second.last_uses[stream] = end_of(stream);
    }
    return block != blocks_.end();
  }

  [[nodiscard]] bool holds(const void* address) const {
    const auto lock = lock_device();
    const std::shared_ptr<Memory> memory = Memory::around(address);
    return memory && blocks_.contains(memory->data());
  }

 private:
  struct Block {
    std::shared_ptr<Memory> memory;
    std::size_t rounded_bytes = 0;
    std::map<c10::StreamId, Mark> last_uses;
  };

  static void deallocate(void* data) {
    if (data == nullptr) {
      return;
    }
    const auto lock = lock_device();
    const Block block = std::move(instance().blocks_.extract(data).mapped());
    instance().stats_.allocated_bytes.decrease(block.rounded_bytes);
    if (std::ranges::all_of(block.last_uses,
                            [](const auto& use) { return is_reached(use.second); })) {
      block.memory->poison();
    }
  }

  std::map<const void*, Block> blocks_;
  at::HostStats stats_;
};

}  // namespace

c10::Allocator& pinned_allocator() {
  at::setHostAllocator(c10::kPrivateUse1, &PinnedAllocator::instance());
  return PinnedAllocator::instance();
}

bool is_pinned(const void* address) {
  return PinnedAllocator::instance().holds(address);
}

void record_pinned_use(const c10::Storage& storage) {
  PinnedAllocator::instance().record(storage.data(), current_stream());
}

}  // namespace refleet::simulated
