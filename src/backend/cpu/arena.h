// The CPU arena: one memory mapping that holds the blocks of one step. It asks for huge pages, so
// that the step takes few page faults, and goes back to the system when the step ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace refleet::detail {

/// Callers choose the offsets. It must outlive its blocks.
class Arena {
 public:
  /// Null if no memory can be mapped.
  static std::unique_ptr<Arena> map(std::int64_t bytes);
  /// How many closed arenas still hold blocks.
  static int lingering();

  Arena(std::byte* base, std::int64_t bytes);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Claims a range and returns its address, or null if the range is not free.
  void* take(std::int64_t offset, std::int64_t bytes);
  void give_back(void* block);
  /// Unmaps every page that no block lies on. The others are unmapped as their blocks come back.
  void close();

 private:
  /// Unmaps the whole pages between two offsets.
  void unmap(std::int64_t first, std::int64_t end) const;

  std::byte* base_;
  std::int64_t bytes_;
  std::mutex mutex_;
  /// The end of each block, by its offset.
  std::map<std::int64_t, std::int64_t> taken_;
  bool is_closed_ = false;
};

}  // namespace refleet::detail
