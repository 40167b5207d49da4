// Kernels that make, resize and copy tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/resize_cpu_dispatch.h>
#include <ATen/ops/set_cpu_dispatch.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <array>

#include "interop/tensor/storages.h"
#include "simulated/allocator.h"
#include "simulated/kernels.h"
#include "simulated/launch.h"
#include "simulated/pinned.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(sizes, &device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> /*device*/, std::optional<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor zero_tensor(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                       std::optional<bool> /*pinned*/) {
  at::Tensor zeros =
      detail::make_dataless_tensor(kDevice, {.dtype = c10::dtype_or_default(dtype),
                                             .sizes = c10::DimVector(sizes),
                                             .strides = c10::contiguous_strides(sizes)});
  zeros._set_zero(true);
  return zeros;
}

/// Once the storage is large enough, the CPU's kernels only change the shape and strides.
void make_room(const c10::Storage& storage, std::size_t bytes) {
  if (bytes > storage.nbytes()) {
    resize_storage(storage, bytes);
  }
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  if (sizes != self.sizes() && c10::multiply_integers(sizes) > 0) {
    make_room(self.storage(), at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(),
                                                                         self.storage_offset()));
  }
  return at::cpu::resize_(self, sizes, format);
}

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, std::int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  if (c10::multiply_integers(sizes) > 0) {
    make_room(storage,
              strides.empty()
                  ? at::detail::computeStorageNbytesContiguous(sizes, self.itemsize(), offset)
                  : at::detail::computeStorageNbytes(sizes, strides, self.itemsize(), offset));
  }
  return at::cpu::set_(self, std::move(storage), offset, sizes, strides);
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, detail::allocate_storage(kDevice, 0), 0, {0}, {});
}

/// As on CUDA, only a copy within the device, or a non-blocking one, returns before it has run.
/// Pageable memory is staged on the way in, and waited for on the way out.
at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (source._is_zerotensor()) {
    return self.zero_();
  }
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "cannot copy a tensor of size ",
              source.sizes(), " into one of size ", self.sizes());
  if (self.numel() == 0 || self.is_same(source)) {
    return self;
  }
  at::assert_no_internal_overlap(self);
  const std::array both{self, source};
  const bool crosses_bus = self.is_cpu() || source.is_cpu();
  const at::Tensor& host = self.is_cpu() ? self : source;
  const bool is_pageable = crosses_bus && !is_pinned(host.storage().data());
  at::Tensor from = on_host(source);
  if (is_pageable && source.is_cpu() && are_computed(both)) {
    run_unobserved([&] { from = from.clone(); });
  }
  submit({.bytes = bytes_of(both) / (crosses_bus ? 2 : 1), .crosses_bus = crosses_bus},
         are_computed(both), [to = on_host(self, /*is_written=*/true), from] { to.copy_(from); });
  if (crosses_bus && (!non_blocking || (is_pageable && self.is_cpu()))) {
    wait_for(end_of(current_stream()));
  } else if (crosses_bus) {
    record_pinned_use(host.storage());
  }
  return self;
}

void record_stream(at::Tensor& self, c10::Stream stream) {
  device_allocator().recordStream(self.storage().data_ptr(), stream);
}

/// Module.to() then keeps its parameters, and so their ties, as it does for CUDA.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_privateuseone());
  };
  return is_dense(self) && is_dense(from);
}

}  // namespace

void register_tensor_kernels(torch::Library& library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("_efficientzerotensor", &zero_tensor);
  library.impl("resize_", &resize);
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("set_", &set_empty);
  library.impl("copy_", &copy);
  library.impl("_has_compatible_shallow_copy_type", &can_take_data_of);
  library.impl("record_stream", &record_stream);
}

}  // namespace refleet::simulated
