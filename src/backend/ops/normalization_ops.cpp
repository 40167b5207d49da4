// Our float32 CPU kernels for normalizations: batch norm's statistics, so that the rest of batch
// norm can be fused and recomputed, and a faster `_safe_softmax` with ATen's bits.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_softmax.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <tuple>

#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kSumLanes = 16;

struct Channel {
  const float* first;
  std::int64_t samples;
  std::int64_t sample_stride;
  std::int64_t plane;
};

template <typename Function>
[[gnu::always_inline]] inline double sum_of(Channel channel, const Function& function) {
  std::array<double, kSumLanes> sums{};
  double total = 0;
  for (std::int64_t sample = 0; sample < channel.samples; ++sample) {
    const float* row = channel.first + (sample * channel.sample_stride);
    std::int64_t index = 0;
    for (; index + kSumLanes <= channel.plane; index += kSumLanes) {
#pragma omp simd
      for (std::int64_t lane = 0; lane < kSumLanes; ++lane) {
        sums[lane] += function(row[index + lane]);
      }
    }
    for (; index < channel.plane; ++index) {
      total += function(row[index]);
    }
  }
  for (const double sum : sums) {
    total += sum;
  }
  return total;
}

/// The mean, and the sum of squares about it.
REFLEET_MULTIVERSION std::array<float, 2> moments(Channel channel) {
  const auto count = static_cast<double>(channel.samples * channel.plane);
  const auto mean = static_cast<float>(sum_of(channel, [](float x) { return x; }) / count);
  const double squares = sum_of(channel, [mean](float x) { return (x - mean) * (x - mean); });
  return {mean, static_cast<float>(squares)};
}

float entry_or(const std::optional<at::Tensor>& vector, std::int64_t index, float otherwise) {
  return vector && vector->defined() ? vector->accessor<const float, 1>()[index] : otherwise;
}

using Statistics = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

Statistics batch_statistics(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                            const std::optional<at::Tensor>& bias, double eps) {
  TORCH_CHECK(input.dim() > 2 && input.numel() > 0 && input.is_contiguous(),
              "the input must be contiguous, with samples, channels and at least one more axis");
  const std::int64_t channels = input.size(1);
  for (const std::optional<at::Tensor>& vector : {weight, bias}) {
    TORCH_CHECK(!vector || !vector->defined() || vector->numel() == channels,
                "the weight and the bias need an entry for each channel");
  }
  const std::int64_t count = input.numel() / channels;
  const std::int64_t plane = count / input.size(0);
  const auto* data = input.const_data_ptr<float>();
  std::array<at::Tensor, std::tuple_size_v<Statistics>> results;
  for (at::Tensor& result : results) {
    result = at::detail::empty_cpu({channels}, at::kFloat);
  }
  at::parallel_for(0, channels, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t channel = first; channel < end; ++channel) {
      const auto [mean, squares] = moments({.first = data + (channel * plane),
                                            .samples = input.size(0),
                                            .sample_stride = channels * plane,
                                            .plane = plane});
      const double variance = squares / static_cast<float>(count);
      const auto inverse =
          static_cast<float>(variance + eps == 0 ? 0 : 1 / std::sqrt(variance + eps));
      const float scale = inverse * entry_or(weight, channel, 1);
      const std::array numbers{mean, inverse, squares / static_cast<float>(count - 1), scale,
                               std::fma(-mean, scale, entry_or(bias, channel, 0))};
      for (std::size_t index = 0; index < results.size(); ++index) {
        results[index].mutable_data_ptr<float>()[channel] = numbers[index];
      }
    }
  });
  return std::tuple_cat(results);
}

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
  library.def(
      "batch_statistics(Tensor input, Tensor? weight, Tensor? bias, float eps) -> (Tensor mean, "
      "Tensor inverse_deviation, Tensor unbiased_variance, Tensor scale, Tensor shift)",
      torch::dispatch(c10::kCPU, &batch_statistics));
  library.def("safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
              torch::dispatch(c10::kCPU, &safe_softmax));
}

}  // namespace refleet::detail
