// A CPU allocator that measures an action's peak memory independently of the library's meter.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace refleet::tests {

class Counter final : public c10::Allocator {
 public:
  template <typename Action>
  static std::int64_t peak_of(const Action& action) {
    Counter& counter = instance();
    counter.sizes_.clear();
    counter.live_ = counter.peak_ = 0;
    c10::SetCPUAllocator(&counter);
    action();
    c10::SetCPUAllocator(c10::GetDefaultCPUAllocator());
    return counter.peak_;
  }

  c10::DataPtr allocate(std::size_t size) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    const std::scoped_lock lock(mutex_);
    live_ += sizes_[data] = static_cast<std::int64_t>(size);
    peak_ = std::max(peak_, live_);
    return {data, data, &release, c10::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* target, const void* source, std::size_t count) const override {
    default_copy_data(target, source, count);
  }

 private:
  static Counter& instance() {
    static Counter counter;
    return counter;
  }
  static void release(void* data) {
    const std::scoped_lock lock(instance().mutex_);
    instance().live_ -= std::exchange(instance().sizes_[data], 0);
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, std::int64_t> sizes_;
  std::int64_t live_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace refleet::tests
