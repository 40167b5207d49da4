#include "recompute/partition.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/util/hash.h>

#include <stdexcept>
#include <string_view>

#include "base/format.h"
#include "recompute/flat_bytes.h"

namespace refleet::detail {
namespace {

std::size_t fingerprint(const at::Tensor& tensor) {
  at::Tensor bytes = to_flat_bytes(tensor);
  if (!bytes.is_cpu()) {
    // Sums by column, so that little has to reach the host.
    constexpr std::int64_t kColumns = 1021;
    constexpr std::int64_t kRowBytes = kColumns * 8;
    bytes = at::constant_pad_nd(bytes, {0, kRowBytes - (bytes.numel() % kRowBytes)});
    bytes = bytes.view(at::kLong).view({-1, kColumns}).sum(0).cpu();
  }
  const std::string_view data(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  return c10::get_hash(std::hash<std::string_view>()(data), tensor.sizes().vec(),
                       tensor.strides().vec());
}

}  // namespace

void require_same_on_all_ranks(const Group& group, const std::vector<at::Tensor>& inputs) {
  std::size_t sum = 0;
  c10::Device device = c10::kCPU;
  for (const at::Tensor& input : inputs) {
    sum = c10::hash_combine(sum, fingerprint(input));
    device = input.device();
  }
  const at::Tensor sums = group.all_gather(
      at::scalar_tensor(static_cast<std::int64_t>(sum), at::device(device).dtype(at::kLong)));
  if (const at::Tensor others = sums.ne(sums[0]).nonzero(); others.numel() > 0) {
    throw std::invalid_argument(format(
        "partition needs a region's inputs to be the same on every rank of mp_group, but those of "
        "rank {} differ from those of rank 0. Let the function capture a rank's own tensors "
        "instead "
        "of taking them as arguments, or turn partition off.",
        others[0].item<std::int64_t>()));
  }
}

at::Tensor own_slice(const Group& group, const at::Tensor& bytes) {
  const std::int64_t length = (bytes.numel() + group.size() - 1) / group.size();
  const at::Tensor part = bytes.slice(0, group.rank() * length, (group.rank() + 1) * length);
  at::Tensor slice = at::zeros({length}, bytes.options());
  slice.narrow(0, 0, part.numel()).copy_(part);
  return slice;
}

}  // namespace refleet::detail
