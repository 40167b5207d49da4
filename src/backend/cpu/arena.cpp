#include "backend/cpu/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace refleet::detail {
namespace {

/// Untouched addresses cost nothing, and spare a slightly larger step a new arena.
constexpr std::int64_t kSpareFactor = 2;

std::mutex shared_arena_mutex;
std::weak_ptr<Arena> shared_arena;

}  // namespace

std::shared_ptr<Arena> Arena::shared(std::int64_t bytes) {
  const std::scoped_lock lock(shared_arena_mutex);
  std::shared_ptr<Arena> arena = shared_arena.lock();
  if (arena && arena->bytes_ >= bytes) {
    return arena;
  }
  if (arena) {
    arena->shrink();
  }
  bytes *= kSpareFactor;
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (base == MAP_FAILED) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  madvise(base, bytes, MADV_HUGEPAGE);
#endif
  arena = std::make_shared<Arena>(static_cast<std::byte*>(base), bytes);
  shared_arena = arena;
  return arena;
}

void Arena::shrink_shared() {
  const std::scoped_lock lock(shared_arena_mutex);
  if (const std::shared_ptr<Arena> arena = shared_arena.lock()) {
    arena->shrink();
  }
}

Arena::~Arena() {
  munmap(base_, bytes_);
}

void* Arena::take(std::int64_t offset, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto above = taken_.lower_bound(offset);
  const bool fits = offset + bytes <= (above == taken_.end() ? bytes_ : above->first);
  if (!fits ||
      (above != taken_.begin() && std::prev(above)->first + std::prev(above)->second > offset)) {
    return nullptr;
  }
  taken_.emplace_hint(above, offset, bytes);
  touched_ = std::max(touched_, offset + bytes);
  return base_ + offset;
}

void Arena::give_back(void* block) {
  const std::scoped_lock lock(mutex_);
  taken_.erase(static_cast<std::byte*>(block) - base_);
}

std::map<std::int64_t, std::int64_t> Arena::taken() const {
  const std::scoped_lock lock(mutex_);
  return taken_;
}

bool Arena::would_grow(std::int64_t height) const {
  const std::scoped_lock lock(mutex_);
  return height > touched_;
}

void Arena::shrink() {
  const std::scoped_lock lock(mutex_);
  const std::int64_t page = getpagesize();
  const auto release_pages = [&](std::int64_t first, std::int64_t end) {
    first = (first + page - 1) / page * page;
    if (end = end / page * page; first < end) {
      madvise(base_ + first, end - first, MADV_DONTNEED);
    }
  };
  std::int64_t free_from = 0;
  for (const auto& [offset, bytes] : taken_) {
    release_pages(std::exchange(free_from, offset + bytes), offset);
  }
  release_pages(free_from, bytes_);
  touched_ = 0;
}

}  // namespace refleet::detail
