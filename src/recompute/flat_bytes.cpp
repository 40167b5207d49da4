#include "recompute/flat_bytes.h"

#include <c10/util/strides.h>

namespace refleet::detail {
namespace {

/// The same memory, read as it is stored and with each broadcast axis once.
TensorMeta stored(TensorMeta meta) {
  meta.conjugated = meta.negated = false;
  for (std::size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    if (meta.strides[axis] == 0) {
      meta.sizes[axis] = std::min<std::int64_t>(meta.sizes[axis], 1);
    }
  }
  return meta;
}

}  // namespace

at::Tensor to_flat_bytes(const at::Tensor& tensor) {
  const at::Tensor elements = make_tensor(tensor.storage(), stored(TensorMeta::of(tensor)));
  const bool is_dense = elements.is_non_overlapping_and_dense();
  return as_bytes(rebase(is_dense ? elements : elements.contiguous()).storage());
}

at::Tensor from_flat_bytes(const at::Tensor& bytes, TensorMeta meta) {
  meta.offset = 0;
  TensorMeta layout = stored(meta);
  if (layout.covers(layout.extent_bytes())) {
    return make_tensor(bytes.storage(), meta);
  }
  const c10::Storage storage = allocate_storage(bytes.device(), meta.extent_bytes());
  const at::Tensor target = make_tensor(storage, layout);
  layout.strides = c10::contiguous_strides(layout.sizes);
  target.copy_(make_tensor(bytes.storage(), layout));
  return make_tensor(storage, meta);
}

}  // namespace refleet::detail
