#include "recompute/flat_bytes.h"

#include <c10/util/strides.h>

namespace refleet::detail {
namespace {

/// The same memory, read as it is stored and with each broadcast axis once.
Geometry stored(Geometry geometry) {
  geometry.conjugated = geometry.negated = false;
  for (std::size_t axis = 0; axis < geometry.sizes.size(); ++axis) {
    if (geometry.strides[axis] == 0) {
      geometry.sizes[axis] = std::min<std::int64_t>(geometry.sizes[axis], 1);
    }
  }
  return geometry;
}

}  // namespace

at::Tensor to_flat_bytes(const at::Tensor& tensor) {
  const at::Tensor elements = make_tensor(tensor.storage(), stored(Geometry::of(tensor)));
  const bool is_dense = elements.is_non_overlapping_and_dense();
  return as_bytes(make_window(is_dense ? elements : elements.contiguous()).storage());
}

at::Tensor from_flat_bytes(const at::Tensor& bytes, Geometry geometry) {
  geometry.offset = 0;
  Geometry layout = stored(geometry);
  if (layout.covers(layout.extent_bytes())) {
    return make_tensor(bytes.storage(), geometry);
  }
  const c10::Storage storage = allocate_storage(bytes.device(), geometry.extent_bytes());
  const at::Tensor target = make_tensor(storage, layout);
  layout.strides = c10::contiguous_strides(layout.sizes);
  target.copy_(make_tensor(bytes.storage(), layout));
  return make_tensor(storage, geometry);
}

}  // namespace refleet::detail
