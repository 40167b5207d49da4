// The model of `refleet train`: a small GPT over bytes, made of LibTorch's own modules.
#pragma once

#include <refleet/recompute.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace refleet::cli {

namespace nn = torch::nn;

/// A transformer block: causal attention and an MLP, each after a layer norm.
class GptBlock : public nn::Module {
 public:
  static constexpr std::int64_t kWidth = 128;
  static constexpr std::int64_t kHeads = 4;
  static constexpr double kDropout = 0.05;

  static nn::LayerNorm layer_norm() { return nn::LayerNorm(nn::LayerNormOptions({kWidth})); }

  at::Tensor forward(at::Tensor x) {
    const auto heads = query_key_value_(attention_norm_(x))
                           .unflatten(-1, {3, kHeads, kWidth / kHeads})
                           .permute({2, 0, 3, 1, 4})
                           .unbind();
    const at::Tensor mixed = at::scaled_dot_product_attention(heads[0], heads[1], heads[2], {}, 0,
                                                              /*is_causal=*/true);
    x = x + at::dropout(merge_(mixed.transpose(1, 2).flatten(2)), kDropout, is_training());
    return x + at::dropout(narrow_(at::gelu(widen_(mlp_norm_(x)))), kDropout, is_training());
  }

 private:
  nn::LayerNorm attention_norm_ = register_module("attention_norm", layer_norm());
  nn::Linear query_key_value_ = register_module("query_key_value", nn::Linear(kWidth, 3 * kWidth));
  nn::Linear merge_ = register_module("merge", nn::Linear(kWidth, kWidth));
  nn::LayerNorm mlp_norm_ = register_module("mlp_norm", layer_norm());
  nn::Linear widen_ = register_module("widen", nn::Linear(kWidth, 4 * kWidth));
  nn::Linear narrow_ = register_module("narrow", nn::Linear(4 * kWidth, kWidth));
};

class ByteGpt : public nn::Module {
 public:
  static constexpr std::int64_t kContext = 128;

  ByteGpt() {
    for (int layer = 0; layer < kLayers; ++layer) {
      blocks_.push_back(
          register_module("block" + std::to_string(layer), std::make_shared<GptBlock>()));
    }
    const torch::NoGradGuard no_grad;
    bytes_->weight.normal_(0, kEmbeddingDeviation);
    positions_->weight.normal_(0, kEmbeddingDeviation);
  }

  /// Maps [batch, length] bytes to the [batch, length, 256] logits of each next byte.
  at::Tensor forward(const at::Tensor& bytes) {
    at::Tensor x = bytes_(bytes) + positions_->weight.narrow(0, 0, bytes.size(1));
    for (int layer = 0; const auto& block : blocks_) {
      const NameScope scope("block" + std::to_string(layer++));
      x = block->forward(x);
    }
    return at::linear(norm_(x), bytes_->weight);
  }

 private:
  static constexpr std::int64_t kVocabulary = 256;
  static constexpr int kLayers = 4;
  static constexpr double kEmbeddingDeviation = 0.04;

  nn::Embedding bytes_ = register_module("bytes", nn::Embedding(kVocabulary, GptBlock::kWidth));
  nn::Embedding positions_ =
      register_module("positions", nn::Embedding(kContext, GptBlock::kWidth));
  nn::LayerNorm norm_ = register_module("norm", GptBlock::layer_norm());
  std::vector<std::shared_ptr<GptBlock>> blocks_;
};

}  // namespace refleet::cli
