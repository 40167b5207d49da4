#include "interop/tensor/storages.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/variable.h>

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "base/format.h"

namespace refleet::detail {
namespace {

c10::Storage borrow_storage(c10::DataPtr data, std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), std::move(data)};
}

/// The context of a data pointer whose memory several storages own.
struct MemoryShare {
  static void release(void* context) {
    const std::unique_ptr<MemoryShare> share(static_cast<MemoryShare*>(context));
    share->give_back();
  }

  static MemoryShare* in(const c10::DataPtr& data) {
    return data.get_deleter() == &release ? static_cast<MemoryShare*>(data.get_context()) : nullptr;
  }

  [[nodiscard]] c10::DataPtr as_data() const {
    return {memory->get(), std::make_unique<MemoryShare>(*this).release(), &release,
            memory->device()};
  }

  /// A device's allocator ignores record_stream() unless the pointer is its own.
  void give_back() const {
    if (!first_owner || first_owner->expired() || memory.use_count() != 2) {
      return;
    }
    c10::DataPtr& data = first_owner->_unsafe_get_target()->_mutable_data_ptr_no_checks();
    if (const MemoryShare* other = in(data); other != nullptr && other->memory == memory) {
      data = std::move(*memory);
    }
  }

  std::shared_ptr<c10::DataPtr> memory;
  /// Empty in that owner's own share.
  std::optional<WeakStorage> first_owner{};
};

}  // namespace

std::string short_dtype_name(c10::ScalarType dtype) {
  static const std::map<c10::ScalarType, std::string> names{
      {c10::kBool, "bool"}, {c10::kByte, "u8"},   {c10::kChar, "i8"},       {c10::kShort, "i16"},
      {c10::kInt, "i32"},   {c10::kLong, "i64"},  {c10::kBFloat16, "bf16"}, {c10::kHalf, "f16"},
      {c10::kFloat, "f32"}, {c10::kDouble, "f64"}};
  return names.contains(dtype) ? names.at(dtype) : c10::toString(dtype);
}

TensorMeta TensorMeta::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .offset = tensor.storage_offset(),
          .conjugated = tensor.is_conj(),
          .negated = tensor.is_neg()};
}

std::int64_t TensorMeta::numel() const {
  return c10::multiply_integers(sizes);
}

std::int64_t TensorMeta::extent_bytes() const {
  return static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset));
}

bool TensorMeta::covers(std::int64_t bytes) const {
  return offset == 0 && !conjugated && !negated && extent_bytes() == bytes &&
         make_dataless_tensor(c10::kCPU, *this).is_non_overlapping_and_dense();
}

std::string TensorMeta::type_name() const {
  return format("{}[{}]", short_dtype_name(dtype), c10::Join(", ", sizes));
}

at::Tensor make_tensor(c10::Storage storage, const TensorMeta& meta) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(meta.dtype, c10::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         c10::scalarTypeToTypeMeta(meta.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides, meta.offset);
  if (meta.conjugated) {
    tensor._set_conj(true);
  }
  if (meta.negated) {
    tensor._set_neg(true);
  }
  return tensor;
}

at::Tensor make_dataless_tensor(c10::Device device, const TensorMeta& meta) {
  return make_tensor(borrow_storage({nullptr, device}, meta.extent_bytes()), meta);
}

at::Tensor rebase(const at::Tensor& tensor) {
  TensorMeta meta = TensorMeta::of(tensor);
  meta.offset = 0;
  // The const pointer, so that a copy-on-write tensor is not copied for being read.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  void* first = const_cast<void*>(tensor.const_data_ptr());
  c10::DataPtr data = c10::InefficientStdFunctionContext::makeDataPtr(
      first, [owner = tensor.storage()](void* /*data*/) {}, tensor.device());
  return make_tensor(borrow_storage(std::move(data), meta.extent_bytes()), meta);
}

c10::Storage allocate_storage(c10::Device device, std::int64_t bytes) {
  const c10::DeviceGuard on_device(device);
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetAllocator(device.type()),
          /*resizable=*/true};
}

c10::Storage clone_storage(const c10::Storage& storage) {
  c10::Storage copy =
      allocate_storage(storage.device(), static_cast<std::int64_t>(storage.nbytes()));
  copy_into(copy, storage);
  return copy;
}

c10::Storage second_owner_of(const c10::Storage& storage) {
  c10::DataPtr& own = pointer_of(storage);
  if (MemoryShare::in(own) == nullptr) {
    own = MemoryShare{.memory = std::make_shared<c10::DataPtr>(std::move(own))}.as_data();
  }
  const MemoryShare share{.memory = MemoryShare::in(own)->memory,
                          .first_owner = storage.getWeakStorageImpl()};
  return borrow_storage(share.as_data(), static_cast<std::int64_t>(storage.nbytes()));
}

at::Tensor as_bytes(const c10::Storage& storage) {
  return make_tensor(storage,
                     {.sizes = {static_cast<std::int64_t>(storage.nbytes())}, .strides = {1}});
}

bool is_pinned(const c10::Storage& storage) {
  return storage && storage.device().is_cpu() && storage.nbytes() > 0 &&
         at::globalContext().isPinnedPtr(storage.data());
}

void copy_into(const c10::Storage& target, const c10::Storage& source) {
  const at::Tensor bytes = as_bytes(source);
  make_tensor(target, TensorMeta::of(bytes)).copy_(bytes);
}

bool is_trainable_leaf(const at::Tensor& tensor) {
  const auto* autograd_meta = torch::autograd::impl::get_autograd_meta(tensor);
  return autograd_meta != nullptr && autograd_meta->requires_grad_ && !autograd_meta->grad_fn_;
}

const char* unusual_kind(const at::Tensor& tensor) {
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    return "subclassed";
  }
  if (tensor.is_nested()) {
    return "nested";
  }
  if (tensor.is_mkldnn()) {
    return "oneDNN";
  }
  if (tensor.layout() != c10::kStrided) {
    return "sparse";
  }
  if (tensor.is_quantized()) {
    return "quantized";
  }
  if (tensor.is_meta()) {
    return "meta";
  }
  return tensor.has_storage() ? nullptr : "wrapped";
}

}  // namespace refleet::detail
