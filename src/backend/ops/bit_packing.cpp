// Boolean masks at one bit for each element, on any device. Fusion replaces these kernels.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

namespace refleet::detail {
namespace {

constexpr std::int64_t kBitsPerByte = 8;

at::Tensor bit_values(c10::Device device) {
  const auto bytes = at::dtype(at::kByte).device(device);
  return at::ones({kBitsPerByte}, bytes).bitwise_left_shift(at::arange(kBitsPerByte, bytes));
}

/// Each row of 8 elements becomes a byte.
at::Tensor pack_bits(const at::Tensor& mask) {
  return mask.mul(bit_values(mask.device())).sum(-1, /*keepdim=*/false, at::kByte);
}

at::Tensor unpack_bits(const at::Tensor& packed) {
  return packed.unsqueeze(-1).bitwise_and(bit_values(packed.device())).ne(0);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
  library.def("pack_bits(Tensor mask) -> Tensor", torch::dispatch(kAnyDevice, &pack_bits));
  library.def("unpack_bits(Tensor packed) -> Tensor", torch::dispatch(kAnyDevice, &unpack_bits));
}

}  // namespace refleet::detail
