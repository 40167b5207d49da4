// The CPU arena: one memory mapping that holds the blocks of every step in the process. It keeps
// its pages between steps, so that a step does not have to fault them in again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace refleet::detail {

/// Callers choose the offsets. The arena is unmapped when its last user and last block are gone.
class Arena {
 public:
  /// The process's arena. If that is smaller than `bytes`, a new one takes its place. Null if no
  /// memory can be mapped.
  static std::shared_ptr<Arena> shared(std::int64_t bytes);
  /// Returns the free pages of the process's arena, if there is one, to the system.
  static void shrink_shared();

  Arena(std::byte* base, std::int64_t bytes) : base_(base), bytes_(bytes) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// Claims a range and returns its address, or null if the range is not free.
  void* take(std::int64_t offset, std::int64_t bytes);
  void give_back(void* block);
  /// The size of each claimed block, by its offset.
  [[nodiscard]] std::map<std::int64_t, std::int64_t> taken() const;
  /// Whether pages below `height` have yet to be faulted in.
  [[nodiscard]] bool would_grow(std::int64_t height) const;
  void shrink();

 private:
  std::byte* base_;
  std::int64_t bytes_;
  mutable std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> taken_;
  std::int64_t touched_ = 0;
};

}  // namespace refleet::detail
