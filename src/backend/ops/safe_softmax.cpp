// The bits of ATen's _safe_softmax in less time, for float32 on the CPU.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_softmax.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace refleet::detail {
namespace {

/// A row of nothing but -inf gives zeros. ATen looks for those in three more passes, but only a row
/// whose softmax is NaN can be one.
at::Tensor safe_softmax(const at::Tensor& input, std::int64_t dim,
                        std::optional<c10::ScalarType> dtype) {
  TORCH_CHECK(
      input.is_contiguous() && input.dim() > 0 && !dtype && (dim == -1 || dim == input.dim() - 1),
      "the input must be contiguous, and the softmax along its last axis");
  const at::Tensor result = at::_softmax(input, dim, /*half_to_float=*/false);
  const std::span in(input.const_data_ptr<float>(), input.numel());
  const std::span out(result.mutable_data_ptr<float>(), result.numel());
  const auto width = static_cast<std::size_t>(input.size(-1));
  const auto is_masked = [](float x) { return x == -std::numeric_limits<float>::infinity(); };
  for (std::size_t first = 0; first < in.size(); first += width) {
    if (std::isnan(out[first]) && std::ranges::all_of(in.subspan(first, width), is_masked)) {
      std::ranges::fill(out.subspan(first, width), 0);
    }
  }
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def("safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
              torch::dispatch(c10::kCPU, &safe_softmax));
}

}  // namespace refleet::detail
