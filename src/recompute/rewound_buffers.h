// Gives a replay the buffers that its region wrote as they were before, such as running statistics.
#pragma once

#include <cstdint>
#include <vector>

#include "recompute/read_write_set.h"

namespace refleet::detail {

/// While it lives, the buffers that a region wrote hold what they did before the region. Whatever
/// the replay then writes is undone.
class RewoundBuffers {
 public:
  explicit RewoundBuffers(const ReadWriteSet& read_write_set);
  RewoundBuffers(const RewoundBuffers&) = delete;
  RewoundBuffers& operator=(const RewoundBuffers&) = delete;
  ~RewoundBuffers();

 private:
  struct SavedBuffer {
    c10::Storage storage;
    c10::Storage contents;
    c10::VariableVersion version_counter;
    std::uint32_t version;
  };

  /// Waits for the region's other streams, and for copies to and from page-locked buffers.
  void wait_for_streams();
  /// Makes the other streams wait for our copies.
  void signal_streams();

  UsedStreams streams_;
  bool has_pinned_ = false;
  std::vector<SavedBuffer> buffers_;
};

}  // namespace refleet::detail
