#include "backend/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <utility>

namespace refleet::detail {
namespace {

/// Linux aligns a mapping to huge pages if its size is a multiple of theirs.
constexpr std::int64_t kHugePageBytes = 2 << 20;

std::atomic<int> lingering_arenas = 0;

}  // namespace

std::unique_ptr<Arena> Arena::map(std::int64_t bytes) {
  bytes = (bytes + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  madvise(base, bytes, MADV_HUGEPAGE);
#endif
  return std::make_unique<Arena>(static_cast<std::byte*>(base), bytes);
}

int Arena::lingering() {
  return lingering_arenas;
}

Arena::Arena(std::byte* base, std::int64_t bytes) : base_(base), bytes_(bytes) {}

Arena::~Arena() {
  close();
}

void* Arena::take(std::int64_t offset, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto above = taken_.lower_bound(offset);
  const bool fits = offset + bytes <= (above == taken_.end() ? bytes_ : above->first);
  if (is_closed_ || !fits || (above != taken_.begin() && std::prev(above)->second > offset)) {
    return nullptr;
  }
  taken_.emplace_hint(above, offset, offset + bytes);
  return base_ + offset;
}

void Arena::give_back(void* block) {
  const std::scoped_lock lock(mutex_);
  const auto entry = taken_.find(static_cast<std::byte*>(block) - base_);
  const auto [offset, end] = *entry;
  const auto above = taken_.erase(entry);
  if (is_closed_) {
    lingering_arenas -= taken_.empty() ? 1 : 0;
    // Only the block's own pages: the addresses around them may be someone else's by now.
    const std::int64_t reach = getpagesize() - 1;
    unmap(std::max(offset - reach, above == taken_.begin() ? 0 : std::prev(above)->second),
          std::min(end + reach, above == taken_.end() ? bytes_ : above->first));
  }
}

void Arena::close() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(is_closed_, true)) {
    return;
  }
  lingering_arenas += taken_.empty() ? 0 : 1;
  std::int64_t free_from = 0;
  for (const auto& [offset, end] : taken_) {
    unmap(std::exchange(free_from, end), offset);
  }
  unmap(free_from, bytes_);
}

void Arena::unmap(std::int64_t first, std::int64_t end) const {
  const std::int64_t page = getpagesize();
  first = (first + page - 1) / page * page;
  if (end = end / page * page; first < end) {
    munmap(base_ + first, end - first);
  }
}

}  // namespace refleet::detail
