// Cross-entropy on the CPU, straight from the logits. Each row is computed in float32 while it lies
// in the cache, so log-probabilities are never stored, and the gradient can replace the logits.
#include <ATen/Parallel.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <numeric>
#include <optional>
#include <span>

#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

/// A row is taken in blocks of this many classes, as float32.
constexpr std::int64_t kClassBlock = 512;
constexpr std::int64_t kLogitsPerTask = 1 << 15;
constexpr float kLowestLogit = -std::numeric_limits<float>::infinity();

using ClassBlock = std::array<float, kClassBlock>;

/// exp(x) for x <= 0, to within two units in the last place. It keeps a NaN, and vectorises.
inline float exp_of_negative(float x) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 12582912;
  constexpr float kLog2High = 0.693359375F;
  constexpr float kLog2Low = -2.12194440e-4F;
  constexpr float kUnderflow = -87;
  const float shifted = (x * std::numbers::log2e_v<float>)+kRounder;
  const float power = shifted - kRounder;
  const float rest = x - (power * kLog2High) - (power * kLog2Low);
  float series = 1.F / 5040;
  for (const float term : {1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F}) {
    series = (series * rest) + term;
  }
  const auto scale = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23U);
  const std::uint32_t kept = x < kUnderflow ? 0 : ~0U;
  return std::bit_cast<float>(std::bit_cast<std::uint32_t>(series * scale) & kept);
}

/// Pads the block with logits that count for nothing.
template <typename Logit>
[[gnu::always_inline]] inline void load_classes(std::span<const Logit> row, std::int64_t first,
                                                ClassBlock& block) {
  const std::int64_t count = std::min(kClassBlock, std::ssize(row) - first);
  for (std::int64_t at = 0; at < count; ++at) {
    block[at] = static_cast<float>(row[first + at]);
  }
  std::fill(block.begin() + count, block.end(), kLowestLogit);
}

/// A row's softmax is exp(logit - highest) / total.
struct SoftmaxTerms {
  float highest;
  float total;
};

template <typename Logit>
REFLEET_MULTIVERSION SoftmaxTerms softmax_terms(std::span<const Logit> row) {
  ClassBlock block;
  ClassBlock highests;
  highests.fill(kLowestLogit);
  for (std::int64_t first = 0; first < std::ssize(row); first += kClassBlock) {
    load_classes(row, first, block);
    for (std::int64_t at = 0; at < kClassBlock; ++at) {
      highests[at] = std::max(highests[at], block[at]);
    }
  }
  const float highest = std::ranges::max(highests);
  ClassBlock totals{};
  for (std::int64_t first = 0; first < std::ssize(row); first += kClassBlock) {
    load_classes(row, first, block);
    for (std::int64_t at = 0; at < kClassBlock; ++at) {
      totals[at] += exp_of_negative(block[at] - highest);
    }
  }
  return {.highest = highest,
          .total = static_cast<float>(std::accumulate(totals.begin(), totals.end(), 0.0))};
}

/// Writes `scale` times the row's softmax, less `scale` at the target. `gradient` may be the row.
template <typename Logit>
REFLEET_MULTIVERSION void write_logit_gradient(std::span<const Logit> row, std::int64_t target,
                                               float scale, Logit* gradient) {
  const auto [highest, total] = softmax_terms(row);
  const float factor = scale / total;
  ClassBlock block;
  for (std::int64_t first = 0; first < std::ssize(row); first += kClassBlock) {
    load_classes(row, first, block);
    for (float& each : block) {
      each = factor * exp_of_negative(each - highest);
    }
    const std::int64_t count = std::min(kClassBlock, std::ssize(row) - first);
    if (target >= first && target < first + count) {
      block[target - first] -= scale;
    }
    for (std::int64_t at = 0; at < count; ++at) {
      gradient[first + at] = static_cast<Logit>(block[at]);
    }
  }
}

/// Calls `visit(index, row, target, weight)` for each row. An ignored row has the target -1 and
/// the weight 0.
template <typename Visit>
void for_each_logit_row(const at::Tensor& logits, const at::Tensor& target,
                        const std::optional<at::Tensor>& weight, std::int64_t ignore_index,
                        const Visit& visit) {
  TORCH_CHECK(logits.dim() == 2 && logits.stride(1) == 1 && target.numel() == logits.size(0),
              "each target needs a contiguous row of logits");
  const std::int64_t classes = logits.size(1);
  const at::Tensor targets = target.to(at::kLong).contiguous();
  const at::Tensor weights =
      weight && weight->defined() ? weight->to(at::kFloat).contiguous() : at::Tensor();
  TORCH_CHECK(!weights.defined() || weights.numel() == classes, "each class needs a weight");
  const auto visit_rows = [&]<typename Logit>(const Logit* data) {
    at::parallel_for(0, logits.size(0), kLogitsPerTask / classes, [&](auto begin, auto end) {
      for (std::int64_t index = begin; index < end; ++index) {
        const std::span<const Logit> row(data + (index * logits.stride(0)), classes);
        const std::int64_t label = targets.const_data_ptr<std::int64_t>()[index];
        if (label == ignore_index) {
          visit(index, row, -1, 0.F);
          continue;
        }
        TORCH_CHECK_INDEX(label >= 0 && label < classes, "Target ", label, " is out of bounds.");
        visit(index, row, label, weights.defined() ? weights.const_data_ptr<float>()[label] : 1.F);
      }
    });
  };
  if (logits.scalar_type() == at::kBFloat16) {
    visit_rows(logits.const_data_ptr<c10::BFloat16>());
  } else {
    visit_rows(logits.const_data_ptr<float>());
  }
}

at::Tensor cross_entropy_of_rows(const at::Tensor& logits, const at::Tensor& target,
                                 const std::optional<at::Tensor>& weight, std::int64_t ignore_index,
                                 c10::ScalarType dtype) {
  const at::Tensor losses = at::empty({logits.size(0)}, logits.options().dtype(at::kFloat));
  auto* loss = losses.mutable_data_ptr<float>();
  for_each_logit_row(
      logits, target, weight, ignore_index,
      [&](std::int64_t index, auto row, std::int64_t label, float factor) {
        loss[index] = 0;
        if (label >= 0) {
          const auto [highest, total] = softmax_terms(row);
          loss[index] = factor * (std::log(total) - (static_cast<float>(row[label]) - highest));
        }
      });
  return losses.to(dtype);
}

at::Tensor& cross_entropy_backward_out(const at::Tensor& grad_output, const at::Tensor& logits,
                                       const at::Tensor& target,
                                       const std::optional<at::Tensor>& weight,
                                       std::int64_t reduction, std::int64_t ignore_index,
                                       const at::Tensor& total_weight, at::Tensor& out) {
  TORCH_CHECK(out.sizes() == logits.sizes() && out.dtype() == logits.dtype() && out.is_contiguous(),
              "the result must be like the logits");
  void* gradient = out.mutable_data_ptr();
  at::Tensor scales = grad_output.to(at::kFloat);
  scales = reduction == at::Reduction::Mean ? scales.div(total_weight) : scales;
  scales = scales.expand({logits.size(0)});
  for_each_logit_row(
      logits, target, weight, ignore_index,
      [&]<typename Logit>(std::int64_t index, std::span<const Logit> row, std::int64_t label,
                          float factor) {
        // With every row ignored, a mean's scale is not finite.
        const float scale =
            label < 0 ? 0 : factor * scales.const_data_ptr<float>()[index * scales.stride(0)];
        write_logit_gradient(row, label, scale,
                             static_cast<Logit*>(gradient) + (index * row.size()));
      });
  return out;
}

at::Tensor cross_entropy_backward(const at::Tensor& grad_output, const at::Tensor& logits,
                                  const at::Tensor& target, const std::optional<at::Tensor>& weight,
                                  std::int64_t reduction, std::int64_t ignore_index,
                                  const at::Tensor& total_weight) {
  at::Tensor gradient = at::empty(logits.sizes(), logits.options());
  return cross_entropy_backward_out(grad_output, logits, target, weight, reduction, ignore_index,
                                    total_weight, gradient);
}

}  // namespace

// The arguments are those of nll_loss_forward and nll_loss_backward, with logits as `self`.
TORCH_LIBRARY_FRAGMENT(refleet, library) {
  library.def(
      "cross_entropy(Tensor self, Tensor target, Tensor? weight, int ignore_index, ScalarType "
      "dtype) -> Tensor",
      torch::dispatch(c10::kCPU, &cross_entropy_of_rows));
  library.def(
      "cross_entropy_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, int "
      "reduction, int ignore_index, Tensor total_weight) -> Tensor",
      torch::dispatch(c10::kCPU, &cross_entropy_backward));
  library.def(
      "cross_entropy_backward.out(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, "
      "int reduction, int ignore_index, Tensor total_weight, *, Tensor(a!) out) -> Tensor(a!)",
      torch::dispatch(c10::kCPU, &cross_entropy_backward_out));
}

}  // namespace refleet::detail
