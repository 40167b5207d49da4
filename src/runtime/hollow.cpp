#include "runtime/hollow.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>

namespace refleet::detail {

c10::Storage make_hollow(std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          c10::DataPtr(nullptr, c10::kCPU), c10::GetCPUAllocator(), /*resizable=*/true};
}

bool fill_hollow(c10::StorageImpl& storage) {
  const c10::DataPtr& held = storage._mutable_data_ptr_no_checks();
  if (!held.device().is_cpu() || held.get() != nullptr || storage.nbytes() == 0) {
    return false;
  }
  c10::DataPtr data = c10::GetCPUAllocator()->allocate(storage.nbytes());
  std::memset(data.get(), 0, storage.nbytes());
  storage.set_data_ptr_noswap(std::move(data));
  return true;
}

void hollow_out(c10::StorageImpl& storage) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, c10::kCPU));
}

}  // namespace refleet::detail
