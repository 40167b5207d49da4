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

/// exp(x) for x <= 0. It keeps a NaN, and vectorises.
inline float exp_of_negative(float x) {
  // Adding this leaves the nearest integer in the low bits.
  constexpr float kRounder = 12582912;
  // ln 2 in two parts, of which the first has few bits, so that its multiples are exact.
  constexpr float kLog2High = 355.F / 512;
  constexpr auto kLog2Low = static_cast<float>(std::numbers::ln2 - kLog2High);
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

REFLEET_MULTIVERSION void copy_logits(const c10::BFloat16* from, std::int64_t count, float* to) {
  std::copy_n(from, count, to);
}

REFLEET_MULTIVERSION void copy_logits(const float* from, std::int64_t count, c10::BFloat16* to) {
  std::copy_n(from, count, to);
}

void copy_logits(const float* from, std::int64_t count, float* to) {
  std::copy_n(from, count, to);
}

REFLEET_MULTIVERSION void raise_to_logits(const ClassBlock& block, ClassBlock& highests) {
  for (std::int64_t at = 0; at < kClassBlock; ++at) {
    highests[at] = std::max(highests[at], block[at]);
  }
}

/// Adds factor * exp(logit - highest) to each of `sums`.
REFLEET_MULTIVERSION void add_exponentials(const ClassBlock& block, float highest, float factor,
                                           ClassBlock& sums) {
  for (std::int64_t at = 0; at < kClassBlock; ++at) {
    sums[at] += factor * exp_of_negative(block[at] - highest);
  }
}

/// Calls `visit(block, first, count)` for each block of the row. The last is padded with logits
/// that count for nothing.
template <typename Logit, typename Visit>
void for_each_class_block(std::span<const Logit> row, const Visit& visit) {
  ClassBlock block{};
  for (std::int64_t first = 0; first < std::ssize(row); first += kClassBlock) {
    const std::int64_t count = std::min(kClassBlock, std::ssize(row) - first);
    copy_logits(&row[first], count, block.data());
    std::fill(block.begin() + count, block.end(), kLowestLogit);
    visit(block, first, count);
  }
}

/// A row's softmax is exp(logit - highest) / total.
struct SoftmaxTerms {
  float highest;
  float total;
};

template <typename Logit>
SoftmaxTerms softmax_terms(std::span<const Logit> row) {
  ClassBlock lanes{};
  lanes.fill(kLowestLogit);
  for_each_class_block(row,
                       [&](const ClassBlock& block, auto...) { raise_to_logits(block, lanes); });
  const float highest = std::ranges::max(lanes);
  lanes.fill(0);
  for_each_class_block(
      row, [&](const ClassBlock& block, auto...) { add_exponentials(block, highest, 1, lanes); });
  return {.highest = highest,
          .total = static_cast<float>(std::accumulate(lanes.begin(), lanes.end(), 0.0))};
}

/// Writes `scale` times the row's softmax, less `scale` at the target. `gradient` may be the row.
template <typename Logit>
void write_logit_gradient(std::span<const Logit> row, std::int64_t target, float scale,
                          Logit* gradient) {
  const SoftmaxTerms terms = softmax_terms(row);
  for_each_class_block(row, [&](const ClassBlock& block, std::int64_t first, std::int64_t count) {
    ClassBlock result{};
    add_exponentials(block, terms.highest, scale / terms.total, result);
    if (target >= first && target < first + count) {
      result[target - first] -= scale;
    }
    copy_logits(result.data(), count, gradient + first);
  });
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
