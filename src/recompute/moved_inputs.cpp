#include "recompute/moved_inputs.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <stdexcept>

#include "base/format.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/storage_checksum.h"

namespace refleet::detail {
namespace {

/// The same memory, read as it is stored and with each broadcast axis once.
TensorMeta as_stored(TensorMeta meta) {
  meta.conjugated = meta.negated = false;
  for (std::size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    if (meta.strides[axis] == 0) {
      meta.sizes[axis] = std::min<std::int64_t>(meta.sizes[axis], 1);
    }
  }
  return meta;
}

/// The elements as one run of bytes, without the gaps of a slice or the repeats of a broadcast. It
/// shares a dense tensor's memory.
at::Tensor to_flat_bytes(const at::Tensor& tensor) {
  const at::Tensor elements = make_tensor(tensor.storage(), as_stored(TensorMeta::of(tensor)));
  const bool is_dense = elements.is_non_overlapping_and_dense();
  return as_bytes(rebase(is_dense ? elements : elements.contiguous()).storage());
}

/// Restores the strides too. `bytes` may be longer than what to_flat_bytes() returned.
at::Tensor from_flat_bytes(const at::Tensor& bytes, TensorMeta meta) {
  meta.offset = 0;
  TensorMeta layout = as_stored(meta);
  if (layout.covers(layout.extent_bytes())) {
    return make_tensor(bytes.storage(), meta);
  }
  const c10::Storage storage = allocate_storage(bytes.device(), meta.extent_bytes());
  const at::Tensor target = make_tensor(storage, layout);
  layout.strides = c10::contiguous_strides(layout.sizes);
  target.copy_(make_tensor(bytes.storage(), layout));
  return make_tensor(storage, meta);
}

std::size_t input_checksum(const at::Tensor& tensor) {
  const at::Tensor bytes = to_flat_bytes(tensor);
  return c10::get_hash(checksum_of(*bytes.storage().unsafeGetStorageImpl(), {.end = bytes.numel()}),
                       tensor.sizes().vec(), tensor.strides().vec());
}

void require_same_on_all_ranks(const Group& group, const std::vector<at::Tensor>& inputs) {
  std::size_t sum = 0;
  c10::Device device = c10::kCPU;
  for (const at::Tensor& input : inputs) {
    sum = c10::hash_combine(sum, input_checksum(input));
    device = input.device();
  }
  const at::Tensor sums = group.all_gather(
      at::scalar_tensor(static_cast<std::int64_t>(sum), at::device(device).dtype(at::kLong)));
  if (const at::Tensor others = sums.ne(sums[0]).nonzero(); others.numel() > 0) {
    throw std::invalid_argument(format(
        "partition needs a region's inputs to be the same on every rank of mp_group, but those of "
        "rank {} differ from those of rank 0. Let the function capture a rank's own tensors "
        "instead of taking them as arguments, or turn partition off.",
        others[0].item<std::int64_t>()));
  }
}

/// A copy of this rank's part of the bytes. All parts are equally long, so the last is padded.
at::Tensor own_slice(const Group& group, const at::Tensor& bytes) {
  const std::int64_t length = (bytes.numel() + group.size() - 1) / group.size();
  const at::Tensor part = bytes.slice(0, group.rank() * length, (group.rank() + 1) * length);
  at::Tensor slice = at::zeros({length}, bytes.options());
  slice.narrow(0, 0, part.numel()).copy_(part);
  return slice;
}

bool is_offloaded(const RegionOptions& options, std::size_t input) {
  return !options.offload.empty() && options.offload[input];
}

bool is_partitioned(const RegionOptions& options) {
  return options.partition && options.partition->size() > 1;
}

/// Skips weights, which never move.
void check_movable(const std::vector<at::Tensor>& inputs, const RegionOptions& options) {
  const OpCallback hidden_from_outer_regions(nullptr, /*isolated=*/true);
  const KernelScope kernels;
  std::vector<at::Tensor> moved;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (is_trainable_leaf(inputs[index]) ||
        !(is_partitioned(options) || is_offloaded(options, index))) {
      continue;
    }
    if (const char* kind = unusual_kind(inputs[index])) {
      throw std::invalid_argument(format(
          "a {} tensor cannot be offloaded or partitioned; pass a dense one, or let the function "
          "capture it",
          kind));
    }
    moved.push_back(inputs[index]);
  }
  if (is_partitioned(options)) {
    require_same_on_all_ranks(*options.partition, moved);
  }
}

Unpacker move_input(const at::Tensor& input, bool offloaded, const std::optional<Group>& group) {
  const OpCallback hidden_from_outer_regions(nullptr, /*isolated=*/true);
  const KernelScope kernels;
  at::Tensor bytes = to_flat_bytes(input);
  bytes = group ? own_slice(*group, bytes) : bytes;
  const Unpacker load = offloaded ? offload(bytes) : [bytes] { return bytes; };
  return [load, group, meta = TensorMeta::of(input)] {
    const KernelScope load_kernels;
    return from_flat_bytes(group ? group->all_gather(load()) : load(), meta);
  };
}

}  // namespace

bool moves_inputs(const RegionOptions& options) {
  return is_partitioned(options) || std::ranges::count(options.offload, true) > 0;
}

InputKeeper input_mover(const std::vector<at::Tensor>& inputs, const RegionOptions& options) {
  if (!moves_inputs(options)) {
    return nullptr;
  }
  check_movable(inputs, options);
  return [&options](std::size_t index, const at::Tensor& input) {
    const auto group = is_partitioned(options) ? options.partition : std::nullopt;
    const bool offloaded = is_offloaded(options, index);
    return input.numel() > 0 && (group || offloaded) ? move_input(input, offloaded, group)
                                                     : nullptr;
  };
}

}  // namespace refleet::detail
