#include "train/gradients/buckets.h"

#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <map>

#include "backend/offload/host_storages.h"

namespace refleet::detail {

Buckets::Buckets(const Weights& weights, const BucketSizes& sizes, bool in_float32) {
  // By the dtype of `.grad`, since torch.save refuses tensors of two dtypes in one storage.
  std::map<c10::ScalarType, std::size_t> open;
  for (const Weight& weight : weights.all()) {
    const at::Tensor& parameter = weight.parameter;
    const c10::ScalarType dtype = sum_dtype_of(weight, in_float32);
    const auto [entry, is_new] =
        open.try_emplace(weight.master.defined() ? dtype : weight.grad_dtype, all_.size());
    if (is_new) {
      all_.push_back({.dtype = dtype});
    }
    Bucket& bucket = all_[entry->second];
    bucket.members.push_back(static_cast<int>(slices_.size()));
    slices_.push_back({.meta = {.dtype = dtype,
                                .sizes = weight.sizes,
                                .strides = parameter.is_non_overlapping_and_dense()
                                               ? c10::DimVector(parameter.strides())
                                               : c10::contiguous_strides(weight.sizes),
                                .offset = bucket.numel}});
    bucket.numel += parameter.numel();
    const auto bytes = static_cast<std::int64_t>(bucket.numel * c10::elementSize(dtype));
    if (bytes >= (entry->second == 0 ? std::min(sizes.last_bytes, sizes.bytes) : sizes.bytes)) {
      open.erase(entry);
    }
  }
  std::ranges::reverse(all_);
  for (int bucket = 0; bucket < std::ssize(all_); ++bucket) {
    for (const int member : all_[bucket].members) {
      slices_[member].bucket = bucket;
    }
  }
}

at::Tensor Buckets::sum_of(int weight) const {
  // Not a view, because LibTorch's zero_grad() detaches a gradient in place.
  return make_tensor(all_[bucket_of(weight)].flat.storage(), slices_[weight].meta);
}

at::Tensor Buckets::cast_in_place(int weight, c10::ScalarType dtype) const {
  at::Tensor sum = sum_of(weight);
  if (dtype == sum.scalar_type()) {
    return sum;
  }
  TensorMeta meta = slices_[weight].meta;
  meta.offset *= static_cast<std::int64_t>(sum.itemsize() / c10::elementSize(dtype));
  meta.dtype = dtype;
  return make_tensor(sum.storage(), meta).copy_(sum.to(dtype));
}

void Buckets::allocate(c10::Device device) {
  for (Bucket& bucket : all_) {
    if (!bucket.flat.defined() || bucket.flat.storage().use_count() > 1) {
      const TensorMeta meta{.dtype = bucket.dtype, .sizes = {bucket.numel}, .strides = {1}};
      bucket.flat.reset();
      bucket.flat = bucket.is_on_host
                        ? make_tensor(allocate_on_host(device, meta.extent_bytes()), meta)
                        : at::empty({bucket.numel}, at::dtype(bucket.dtype).device(device));
    }
  }
}

void Buckets::free() {
  for (Bucket& bucket : all_) {
    bucket.flat.reset();
  }
}

void Buckets::set_on_host(int bucket, bool is_on_host) {
  if (all_[bucket].flat.defined()) {
    detail::set_on_host(all_[bucket].flat.storage(), is_on_host);
  }
  all_[bucket].is_on_host = is_on_host;
}

}  // namespace refleet::detail
