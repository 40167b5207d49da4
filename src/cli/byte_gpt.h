// A small GPT over bytes, made of LibTorch's own modules.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace refleet::cli {

class ByteGpt : public torch::nn::Module {
 public:
  static constexpr std::int64_t kContext = 128;

  ByteGpt();

  /// From [batch, length] bytes to [batch, length, 256] logits of the next.
  at::Tensor forward(const at::Tensor& bytes);

 private:
  class Block;

  torch::nn::Embedding bytes_;
  torch::nn::Embedding positions_;
  std::vector<std::shared_ptr<Block>> blocks_;
  torch::nn::LayerNorm norm_;
};

}  // namespace refleet::cli
