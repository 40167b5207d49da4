// Fused attention, under the names of cuDNN's ops, which are what an H100 runs.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_like.h>

#include <array>
#include <cmath>
#include <limits>

#include "simulated/generator.h"
#include "simulated/kernels.h"
#include "simulated/launch.h"

namespace refleet::simulated {
namespace {

using at::Tensor;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Attention on the host, in float32. Tensors are batch x heads x positions x features.
struct Attention {
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor bias;
  /// Dropout's seed, which backward reads from forward's result.
  Tensor seed;
  double dropout;
  bool is_causal;
  double scale;

  /// The FLOPs of forward's two products. A causal kernel skips half of each.
  [[nodiscard]] std::int64_t flops() const {
    return (is_causal ? 2 : 4) * query.numel() * key.size(2);
  }

  [[nodiscard]] Tensor for_each_head(const Tensor& grouped) const {
    return grouped.to(at::kFloat).repeat_interleave(query.size(1) / key.size(1), 1);
  }

  [[nodiscard]] Tensor for_each_group(const Tensor& heads) const {
    return heads.unflatten(1, {key.size(1), -1}).sum(2);
  }

  [[nodiscard]] Tensor scores() const {
    Tensor scores = query.to(at::kFloat).matmul(for_each_head(key).mT()).mul_(scale);
    if (bias.defined()) {
      scores.add_(bias);
    }
    if (is_causal) {
      scores.add_(scores.new_full({query.size(2), key.size(2)}, -kInfinity).triu_(1));
    }
    return scores;
  }

  [[nodiscard]] Tensor dropped(const Tensor& weights) const {
    if (dropout == 0) {
      return weights;
    }
    const at::Generator generator = at::detail::createCPUGenerator(seed.item<std::int64_t>());
    return weights.new_empty(weights.sizes())
        .bernoulli_(1 - dropout, generator)
        .mul_(weights)
        .mul_(dropout == 1 ? 0 : 1 / (1 - dropout));
  }

  void forward(const Tensor& output, const Tensor& log_sums) const {
    const Tensor weights = scores();
    // A row that is all masked attends to nothing.
    log_sums.copy_(weights.logsumexp(-1, /*keepdim=*/true));
    log_sums.masked_fill_(log_sums.eq(-kInfinity), 0);
    output.copy_(dropped(weights.sub_(log_sums).exp_()).matmul(for_each_head(value)));
  }

  void backward(const Tensor& gradient, const Tensor& output, const Tensor& log_sums,
                const std::array<Tensor, 3>& results) const {
    const Tensor incoming = gradient.to(at::kFloat);
    const Tensor weights = scores().sub_(log_sums).exp_();
    const Tensor of_scores = dropped(incoming.matmul(for_each_head(value).mT()))
                                 .sub_(incoming.mul(output).sum(-1, /*keepdim=*/true))
                                 .mul_(weights)
                                 .mul_(scale);
    results[0].copy_(of_scores.matmul(for_each_head(key)));
    results[1].copy_(for_each_group(of_scores.mT().matmul(query.to(at::kFloat))));
    results[2].copy_(for_each_group(dropped(weights).mT().matmul(incoming)));
  }
};

Attention attention_on_host(const Tensor& query, const Tensor& key, const Tensor& value,
                            const Tensor& bias, const Tensor& seed, double dropout, bool is_causal,
                            std::optional<double> scale) {
  return {.query = on_host(query),
          .key = on_host(key),
          .value = on_host(value),
          .bias = on_host(bias),
          .seed = on_host(seed),
          .dropout = dropout,
          .is_causal = is_causal,
          .scale = scale.value_or(1 / std::sqrt(query.size(3)))};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> attend(
    const Tensor& query, const Tensor& key, const Tensor& value, const std::optional<Tensor>& bias,
    bool /*needs_log_sums*/, double dropout, bool is_causal, bool /*returns_mask*/,
    std::optional<double> scale) {
  const Tensor output = at::empty_like(query);
  const Tensor log_sums =
      query.new_empty({query.size(0), query.size(1), query.size(2), 1}, at::kFloat);
  const Tensor seed = query.new_empty({}, at::kLong);
  const Tensor offset = query.new_empty({}, at::kLong);
  const Attention attention = attention_on_host(query, key, value, bias.value_or(Tensor()), seed,
                                                dropout, is_causal, scale);
  const std::array tensors{query, key, value, bias.value_or(Tensor()), output, log_sums};
  submit({.bytes = bytes_of(tensors), .flops = attention.flops()}, are_computed(tensors),
         [attention, drawn = dropout == 0 ? 0 : draw_seed(), offset = on_host(offset),
          output = on_host(output), log_sums = on_host(log_sums)] {
           attention.seed.fill_(static_cast<std::int64_t>(drawn));
           offset.zero_();
           attention.forward(output, log_sums);
         });
  return {output, log_sums, {}, {}, query.size(2), key.size(2), seed, offset, {}};
}

std::tuple<Tensor, Tensor, Tensor> attend_backward(
    const Tensor& gradient, const Tensor& query, const Tensor& key, const Tensor& value,
    const Tensor& output, const Tensor& log_sums, const Tensor& seed, const Tensor& /*offset*/,
    const Tensor& bias, const Tensor& /*query_starts*/, const Tensor& /*key_starts*/,
    std::int64_t /*longest_query*/, std::int64_t /*longest_key*/, double dropout, bool is_causal,
    std::optional<double> scale) {
  const std::array results{at::empty_like(query), at::empty_like(key), at::empty_like(value)};
  const Attention attention =
      attention_on_host(query, key, value, bias, seed, dropout, is_causal, scale);
  const std::array tensors{gradient, query,    key,        value,      bias,
                           output,   log_sums, results[0], results[1], results[2]};
  submit({.bytes = bytes_of(tensors), .flops = attention.flops() * 5 / 2}, are_computed(tensors),
         [attention, gradient = on_host(gradient), output = on_host(output),
          log_sums = on_host(log_sums),
          results = std::array{on_host(results[0]), on_host(results[1]), on_host(results[2])}] {
           attention.backward(gradient, output, log_sums, results);
         });
  return {results[0], results[1], results[2]};
}

std::int64_t choose_backend(const Tensor& query, const Tensor& key, const Tensor& value,
                            const std::optional<Tensor>& bias, double /*dropout*/,
                            bool /*is_causal*/, std::optional<double> /*scale*/, bool has_groups) {
  const at::Context& settings = at::globalContext();
  const bool is_allowed = settings.userEnabledCuDNNSDP() || settings.userEnabledFlashSDP() ||
                          settings.userEnabledMemEfficientSDP();
  const bool fits = query.dim() == 4 && key.dim() == 4 && key.sizes() == value.sizes() &&
                    query.numel() > 0 && key.numel() > 0 && query.size(0) == key.size(0) &&
                    (has_groups || query.size(1) == key.size(1)) &&
                    query.scalar_type() != at::kDouble && !(bias && bias->requires_grad());
  return static_cast<std::int64_t>(is_allowed && fits ? at::SDPBackend::cudnn_attention
                                                      : at::SDPBackend::math);
}

}  // namespace

void register_attention_kernels(torch::Library& library) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_backend);
  library.impl("_fused_sdp_choice", &choose_backend);
  library.impl("_scaled_dot_product_cudnn_attention", &attend);
  library.impl("_scaled_dot_product_cudnn_attention_backward", &attend_backward);
}

}  // namespace refleet::simulated
