#include "simulated/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <new>

#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

constexpr std::size_t kLargestComputedBytes = 4 << 20;
constexpr std::align_val_t kAlignment{512};

std::atomic<bool> counting = false;

auto& by_address() {
  static auto& all = *std::make_unique<std::map<const void*, std::weak_ptr<Memory>>>().release();
  return all;
}

void* map_untouched(std::size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    throw std::bad_alloc();
  }
  return data;
}

}  // namespace

void set_counting(bool is_on) {
  counting = is_on;
}

bool is_counting() {
  return counting;
}

bool is_only_counted(std::size_t block_bytes) {
  return counting && block_bytes > kLargestComputedBytes;
}

std::shared_ptr<Memory> Memory::make(std::size_t bytes) {
  auto memory = std::make_shared<Memory>(bytes);
  const auto lock = lock_device();
  by_address()[memory->data_] = memory;
  return memory;
}

std::shared_ptr<Memory> Memory::around(const void* address) {
  const auto lock = lock_device();
  const auto after = by_address().upper_bound(address);
  auto memory = after == by_address().begin() ? nullptr : std::prev(after)->second.lock();
  return memory && address < static_cast<std::byte*>(memory->data_) + memory->bytes_ ? memory
                                                                                     : nullptr;
}

Memory::Memory(std::size_t bytes)
    : bytes_(bytes),
      is_mapped_(is_only_counted(bytes)),
      data_(is_mapped_ ? map_untouched(bytes) : operator new(bytes, kAlignment)) {}

Memory::~Memory() {
  const auto lock = lock_device();
  by_address().erase(data_);
  if (is_mapped_) {
    munmap(data_, bytes_);
  } else {
    operator delete(data_, kAlignment);
  }
}

void Memory::poison() const {
  if (!is_mapped_) {
    // The start of a huge block is enough to spoil a result, and filling gigabytes takes seconds.
    constexpr std::size_t kMostPoisonedBytes = 256 << 20;
    std::memset(data_, counting ? 0 : 0xFF, std::min(bytes_, kMostPoisonedBytes));
  }
}

}  // namespace refleet::simulated
