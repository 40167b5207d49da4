#include "interop/tensor/fake_storage.h"

#include "interop/dispatch/dispatch_mode.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

c10::Storage make_fake_storage(c10::Device device, std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes),
          c10::DataPtr(nullptr, device), c10::GetAllocator(device.type()), /*resizable=*/true};
}

bool materialize_fake_storage(c10::StorageImpl& storage) {
  if (storage._mutable_data_ptr_no_checks().get() != nullptr || storage.nbytes() == 0 ||
      storage.device().is_meta()) {
    return false;
  }
  const KernelScope kernels;
  const PausedDispatchMode paused;
  const c10::Storage zeros =
      allocate_storage(storage.device(), static_cast<std::int64_t>(storage.nbytes()));
  as_bytes(zeros).zero_();
  storage.set_data_ptr_noswap(zeros.set_data_ptr(c10::DataPtr(nullptr, storage.device())));
  return true;
}

void turn_into_fake_storage(c10::StorageImpl& storage) {
  storage.set_data_ptr_noswap(c10::DataPtr(nullptr, storage.device()));
}

}  // namespace refleet::detail
