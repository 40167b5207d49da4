// Works out the peak memory of the plain (uncompiled) step. It cannot be measured, because a
// capture evicts saved tensors and so never holds that much.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "compile/capture/buffers.h"

namespace refleet::detail {

/// In the plain step a buffer lives while the code holds it, or autograd has it saved.
class PlainMemory {
 public:
  void add(const Buffer& buffer, std::int64_t bytes) {
    live_.push_back({.buffer = &buffer, .bytes = bytes});
    live_bytes_ += bytes;
  }

  /// A gradient stays to the end. If `takes_buffer`, it needs no memory beside the buffer's.
  void add_gradient(const Buffer& buffer, std::int64_t bytes, bool takes_buffer) {
    remove_dead();
    const auto entry = std::ranges::find(live_, &buffer, &Entry::buffer);
    if (takes_buffer && entry != live_.end()) {
      live_.erase(entry);
    } else {
      live_bytes_ += bytes;
      note_op(0);
    }
  }

  /// Call before an op runs.
  void remove_dead() {
    std::erase_if(live_, [&](const Entry& entry) {
      const bool dead = entry.buffer->evicted_saves == 0 && !entry.buffer->is_alive();
      live_bytes_ -= dead ? entry.bytes : 0;
      return dead;
    });
  }

  /// Call after an op's results are added.
  void note_op(std::int64_t temporary_bytes) {
    latest_ = live_bytes_ + temporary_bytes;
    peak_ = std::max(peak_, latest_);
  }

  [[nodiscard]] std::int64_t latest() const { return latest_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  struct Entry {
    const Buffer* buffer;
    std::int64_t bytes;
  };

  std::vector<Entry> live_;
  std::int64_t live_bytes_ = 0;
  std::int64_t latest_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace refleet::detail
