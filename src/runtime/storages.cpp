#include "runtime/storages.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/version.h>

#include <format>
#include <utility>

namespace refleet::detail {
namespace {

std::string short_name(c10::ScalarType dtype) {
  const std::size_t bits = 8 * c10::elementSize(dtype);
  switch (dtype) {
    case c10::kBool:
      return "bool";
    case c10::kByte:
      return "u8";
    case c10::kBFloat16:
      return "bf16";
    case c10::kHalf:
    case c10::kFloat:
    case c10::kDouble:
      return std::format("f{}", bits);
    case c10::kChar:
    case c10::kShort:
    case c10::kInt:
    case c10::kLong:
      return std::format("i{}", bits);
    default:
      return c10::toString(dtype);
  }
}

c10::Storage borrow_storage(c10::DataPtr data, std::int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<std::size_t>(bytes), std::move(data)};
}

}  // namespace

Geometry Geometry::of(const at::Tensor& tensor) {
  return {.dtype = tensor.scalar_type(),
          .sizes = c10::DimVector(tensor.sizes()),
          .strides = c10::DimVector(tensor.strides()),
          .offset = tensor.storage_offset(),
          .conjugated = tensor.is_conj(),
          .negated = tensor.is_neg()};
}

std::int64_t Geometry::numel() const {
  return c10::multiply_integers(sizes);
}

std::int64_t Geometry::extent_bytes() const {
  return static_cast<std::int64_t>(
      at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset));
}

bool Geometry::covers(std::int64_t bytes) const {
  return offset == 0 && !conjugated && !negated && extent_bytes() == bytes &&
         make_dataless_tensor(c10::kCPU, *this).is_non_overlapping_and_dense();
}

std::string Geometry::type_name() const {
  return std::format("{}[{}]", short_name(dtype), c10::Join(", ", sizes));
}

at::Tensor make_tensor(c10::Storage storage, const Geometry& geometry) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(geometry.dtype, c10::kStrided, storage.device()));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         c10::scalarTypeToTypeMeta(geometry.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(geometry.sizes, geometry.strides,
                                                      geometry.offset);
  if (geometry.conjugated) {
    tensor._set_conj(true);
  }
  if (geometry.negated) {
    tensor._set_neg(true);
  }
  return tensor;
}

at::Tensor make_dataless_tensor(c10::Device device, const Geometry& geometry) {
  return make_tensor(borrow_storage({nullptr, device}, geometry.extent_bytes()), geometry);
}

at::Tensor make_window(const at::Tensor& tensor) {
  Geometry geometry = Geometry::of(tensor);
  geometry.offset = 0;
  // The const pointer, so that a copy-on-write tensor is not copied for being read.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  void* first = const_cast<void*>(tensor.const_data_ptr());
  c10::DataPtr data = c10::InefficientStdFunctionContext::makeDataPtr(
      first, [owner = tensor.storage()](void* /*data*/) {}, tensor.device());
  return make_tensor(borrow_storage(std::move(data), geometry.extent_bytes()), geometry);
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

at::Tensor as_bytes(const c10::Storage& storage) {
  return make_tensor(storage,
                     {.sizes = {static_cast<std::int64_t>(storage.nbytes())}, .strides = {1}});
}

void copy_into(const c10::Storage& target, const c10::Storage& source) {
  const at::Tensor bytes = as_bytes(source);
  make_tensor(target, Geometry::of(bytes)).copy_(bytes);
}

bool is_trainable_leaf(const at::Tensor& tensor) {
  const auto* meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && meta->requires_grad_ && !meta->grad_fn_;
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

void seal(c10::StorageImpl& storage, const std::string& message) {
  // Despite its name, this keeps the data.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
// These versions have no call that undoes seal(). An explicit instantiation may name a private
// member.
bool& sealed_flag(c10::StorageImpl& storage);

template <bool c10::StorageImpl::* Flag>
struct SealedFlag {
  friend bool& sealed_flag(c10::StorageImpl& storage) { return storage.*Flag; }
};
template struct SealedFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

void unseal(c10::StorageImpl& storage) {
  sealed_flag(storage) = false;
  storage.get_extra_meta().custom_data_ptr_error_msg_.reset();
}
#else
void unseal(c10::StorageImpl& storage) {
  storage.clear_data_ptr_access_error_msg_();
}
#endif

}  // namespace refleet::detail
