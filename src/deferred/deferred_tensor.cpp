#include "deferred/deferred_tensor.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "base/format.h"
#include "interop/tensor/fake_storage.h"

namespace refleet::detail {
namespace {

std::atomic<std::int64_t> deferred_storages = 0;
/// Guards the values that storages hold, since one thread may compute what another reads.
std::mutex deferred_values_mutex;

void delete_deferred_value(void* value) {
  const std::unique_ptr<DeferredValue> owned(static_cast<DeferredValue*>(value));
  --deferred_storages;
}

void forbid_access_to_deferred(const c10::Storage& storage) {
  const auto& value = *static_cast<DeferredValue*>(pointer_of(storage).get_context());
  forbid_data_access(
      *storage.unsafeGetStorageImpl(),
      format("this code reads a tensor's memory without an op, but under exact=False the memory "
             "budget has not computed that tensor yet. It comes from {}. Call its data_ptr() in "
             "Python first, which computes it, or use exact=True.",
             value.op->root->label));
}

}  // namespace

at::Tensor make_deferred_tensor(const DeferredValue& value, c10::Device device) {
  const c10::Storage storage = make_fake_storage(device, value.op->result_bytes[value.result]);
  storage.set_data_ptr_noswap(
      {nullptr, std::make_unique<DeferredValue>(value).release(), &delete_deferred_value, device});
  ++deferred_storages;
  at::Tensor tensor = make_tensor(storage, value.op->op.results[value.result].meta);
  forbid_access_to_deferred(storage);
  update_deferred_key(tensor);
  return tensor;
}

bool any_deferred_tensors() {
  return deferred_storages > 0;
}

bool is_deferred(const c10::Storage& storage) {
  return storage && pointer_of(storage).get_deleter() == &delete_deferred_value;
}

bool is_deferred(const at::Tensor& tensor) {
  return tensor.defined() && is_deferred(tensor.unsafeGetTensorImpl()->unsafe_storage());
}

std::optional<DeferredValue> deferred_value_of(const c10::Storage& storage) {
  const std::scoped_lock lock(deferred_values_mutex);
  return is_deferred(storage)
             ? std::optional(*static_cast<DeferredValue*>(pointer_of(storage).get_context()))
             : std::nullopt;
}

void set_deferred_value(const c10::Storage& storage, const DeferredValue& value) {
  const std::scoped_lock lock(deferred_values_mutex);
  TORCH_CHECK(is_deferred(storage), "one thread has written a tensor while another was reading it");
  *static_cast<DeferredValue*>(pointer_of(storage).get_context()) = value;
}

void fill_deferred_storage(const c10::Storage& storage, const c10::Storage& computed) {
  // Destroyed after the lock, since freeing the ops' operands may wait for Python.
  c10::DataPtr ops;
  const std::scoped_lock lock(deferred_values_mutex);
  if (is_deferred(storage)) {
    ops = std::move(pointer_of(storage));
    storage.set_data_ptr_noswap(std::move(pointer_of(computed)));
    allow_data_access(*storage.unsafeGetStorageImpl());
  }
}

void update_deferred_key(const at::Tensor& tensor) {
  if (tensor.defined() && is_deferred(tensor) != tensor.key_set().has(kWrapperKey)) {
    set_wrapper_key(tensor, is_deferred(tensor));
  }
}

void allow_view_of_deferred(const c10::Storage& storage, bool allows) {
  const std::scoped_lock lock(deferred_values_mutex);
  if (allows) {
    allow_data_access(*storage.unsafeGetStorageImpl());
  } else if (is_deferred(storage)) {
    forbid_access_to_deferred(storage);
  }
}

}  // namespace refleet::detail
