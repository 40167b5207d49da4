#include "backend/offload/host_storages.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "backend/offload/pinned_pool.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

/// The deleter marks a pointer as one to the host. Its context is the CPU's storage.
void free_host_side(void* context) {
  const std::unique_ptr<c10::Storage> host(static_cast<c10::Storage*>(context));
}

std::int64_t size_of(const c10::Storage& storage) {
  return static_cast<std::int64_t>(storage.nbytes());
}

}  // namespace

bool is_on_host(const c10::Storage& storage) {
  return storage && pointer_of(storage).get_deleter() == &free_host_side;
}

c10::Storage host_side_of(const c10::Storage& storage) {
  TORCH_INTERNAL_ASSERT(is_on_host(storage));
  return *static_cast<const c10::Storage*>(pointer_of(storage).get_context());
}

c10::Storage allocate_on_host(c10::Device device, std::int64_t bytes) {
  auto host = std::make_unique<c10::Storage>(allocate_pinned(device, bytes));
  void* data = host->mutable_data();
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          c10::DataPtr(data, host.release(), &free_host_side, device),
          c10::GetAllocator(device.type()), /*resizable=*/true};
}

void set_on_host(const c10::Storage& storage, bool wants_host) {
  if (wants_host && !is_on_host(storage)) {
    StagedStorages({}).store({&storage, 1});
  } else if (!wants_host && is_on_host(storage)) {
    const c10::Storage here = allocate_storage(storage.device(), size_of(storage));
    const AsyncCopy copy(here, host_side_of(storage));
    swap_memory(storage, here);
  }
}

void swap_memory(const c10::Storage& one, const c10::Storage& other) {
  c10::DataPtr own = one.set_data_ptr(c10::DataPtr(nullptr, one.device()));
  one.set_data_ptr_noswap(other.set_data_ptr(std::move(own)));
}

StagedStorages::StagedStorages(std::span<const c10::Storage> storages) {
  for (const c10::Storage& storage : storages) {
    const auto is_same = [&](const Entry& entry) { return same_storage(entry.storage, storage); };
    if (is_on_host(storage) && std::ranges::none_of(entries_, is_same)) {
      Entry& entry = entries_.emplace_back(storage, host_side_of(storage),
                                           allocate_storage(storage.device(), size_of(storage)));
      entry.copy.emplace(entry.spare, entry.host);
    }
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): two live storages swap pointers
StagedStorages::~StagedStorages() {
  for (const Entry& entry : entries_) {
    if (entry.is_in_use) {
      swap_memory(entry.storage, entry.spare);
    }
  }
}

void StagedStorages::use() {
  for (Entry& entry : entries_) {
    entry.copy.reset();
    if (!std::exchange(entry.is_in_use, true)) {
      swap_memory(entry.storage, entry.spare);
    }
  }
}

void StagedStorages::store(std::span<const c10::Storage> others) {
  const auto put_back = [](Entry& entry) {
    swap_memory(entry.storage, entry.spare);
    entry.is_in_use = false;
    entry.copy.emplace(entry.host, entry.spare);
  };
  // An optimizer may have replaced or resized its state. The old memory is then of no use.
  entries_.remove_if([](const Entry& entry) {
    return entry.storage.use_count() == 1 || entry.storage.nbytes() != entry.host.nbytes();
  });
  for (Entry& entry : entries_) {
    if (entry.is_in_use) {
      put_back(entry);
    }
  }
  for (const c10::Storage& storage : others) {
    if (!is_on_host(storage)) {
      const c10::Storage moved = allocate_on_host(storage.device(), size_of(storage));
      put_back(entries_.emplace_back(storage, host_side_of(moved), moved));
    }
  }
}

}  // namespace refleet::detail
