// Takes tensors apart into a storage and metadata, and builds them again, without the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>
#include <c10/util/DimVector.h>

#include <cstdint>
#include <string>

#include "interop/tensor/data_access_hook.h"

namespace refleet::detail {

/// A weak pointer also keeps its target's address from being reused, so the address can be a key.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;
using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

/// As in "bf16".
std::string short_dtype_name(c10::ScalarType dtype);

/// How a tensor views its storage.
struct TensorMeta {
  static TensorMeta of(const at::Tensor& tensor);

  [[nodiscard]] std::int64_t numel() const;
  /// From the start of the storage to the end of the last element.
  [[nodiscard]] std::int64_t extent_bytes() const;
  /// Whether each of the storage's `bytes` belongs to exactly one element, which reads it as it is.
  [[nodiscard]] bool covers(std::int64_t bytes) const;
  /// As in "f32[4, 512]".
  [[nodiscard]] std::string type_name() const;
  bool operator==(const TensorMeta&) const = default;

  c10::ScalarType dtype = c10::kByte;
  c10::DimVector sizes;
  c10::DimVector strides;
  std::int64_t offset = 0;
  bool conjugated = false;
  bool negated = false;
};

at::Tensor make_tensor(c10::Storage storage, const TensorMeta& meta);

/// A tensor with no memory, only for ops that ignore their argument's data.
at::Tensor make_dataless_tensor(c10::Device device, const TensorMeta& meta);

/// The tensor's memory under a storage of its own that starts at the first element. Slices of one
/// data set then look alike, whatever their offset.
at::Tensor rebase(const at::Tensor& tensor);

c10::Storage allocate_storage(c10::Device device, std::int64_t bytes);
c10::Storage clone_storage(const c10::Storage& storage);
/// Another storage on the same memory, which then lives for as long as either of them has it.
c10::Storage second_owner_of(const c10::Storage& storage);
/// Unlike data_ptr(), this sets off no data access hook, and works under forbid_data_access().
inline c10::DataPtr& pointer_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
}
/// Unlike is_alias_of(), this works under forbid_data_access().
inline bool same_storage(const c10::Storage& left, const c10::Storage& right) {
  return left.unsafeGetStorageImpl() == right.unsafeGetStorageImpl();
}
at::Tensor as_bytes(const c10::Storage& storage);

/// Whether the storage is page-locked host memory. Copies to or from it may return before they run.
bool is_pinned(const c10::Storage& storage);
/// Copies all of `source` to the start of `target`.
void copy_into(const c10::Storage& target, const c10::Storage& source);

/// Whether the tensor is a leaf that needs a gradient. Unlike is_leaf(), it never rebuilds a view.
bool is_trainable_leaf(const at::Tensor& tensor);

/// Why a tensor is not plain strided memory ("sparse", ...), or null if it is.
const char* unusual_kind(const at::Tensor& tensor);

}  // namespace refleet::detail
