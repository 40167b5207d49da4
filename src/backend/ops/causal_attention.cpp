// Causal attention on the CPU that leaves out the blocks above the diagonal.
#include <ATen/ceil_div.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <tuple>

namespace refleet::detail {
namespace {

/// Each block of queries attends to the keys up to its own end. Tensors are batch x heads x
/// positions x features.
std::tuple<at::Tensor, at::Tensor> causal_attention(const at::Tensor& query, const at::Tensor& key,
                                                    const at::Tensor& value,
                                                    std::optional<double> scale, std::int64_t block,
                                                    c10::IntArrayRef output_stride,
                                                    c10::IntArrayRef logsumexp_stride) {
  constexpr int kPositions = 2;
  TORCH_CHECK(query.dim() == 4 && query.size(kPositions) == key.size(kPositions) && block > 0,
              "attention in blocks needs four axes, and as many queries as keys");
  const std::int64_t length = query.size(kPositions);
  const at::Tensor output = at::empty_strided(query.sizes(), output_stride, query.options());
  const at::Tensor logsumexp =
      at::empty_strided(query.sizes().slice(0, 3), logsumexp_stride, query.options());
  // Returns whether the results have no NaN.
  const auto attend = [&](std::int64_t first, std::int64_t end,
                          const std::optional<at::Tensor>& mask) {
    const auto [part, sums] = at::_scaled_dot_product_flash_attention_for_cpu(
        query.slice(kPositions, first, end), key.slice(kPositions, 0, end),
        value.slice(kPositions, 0, end), /*dropout_p=*/0, /*is_causal=*/false, mask, scale);
    output.slice(kPositions, first, end).copy_(part);
    logsumexp.slice(kPositions, first, end).copy_(sums);
    return !std::isnan(part.sum().item<double>());
  };
  const std::int64_t width = at::round_up(length, block);
  const at::Tensor mask =
      at::full({block, width}, -std::numeric_limits<double>::infinity(), query.options())
          .triu_(width - block + 1);
  for (std::int64_t first = 0; first < length; first += block) {
    const std::int64_t end = std::min(first + block, length);
    if (attend(first, end, mask.narrow(0, 0, end - first).narrow(1, width - block - first, end))) {
      continue;
    }
    // The mask is added to the scores, which cannot hide a NaN or an infinity at a later position.
    // A single query needs no mask.
    for (std::int64_t position = first; position < end; ++position) {
      attend(position, position + 1, std::nullopt);
    }
  }
  return {output, logsumexp};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def(
      "causal_attention(Tensor query, Tensor key, Tensor value, float? scale, int block, "
      "int[] output_stride, int[] logsumexp_stride) -> (Tensor output, Tensor logsumexp)",
      torch::dispatch(c10::kCPU, &causal_attention));
}

}  // namespace refleet::detail
