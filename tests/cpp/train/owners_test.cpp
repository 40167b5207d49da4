#include "train/gradients/owners.h"

#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace refleet::detail {
namespace {

/// The shapes of Llama 3's 8B weights, with no memory.
std::vector<at::Tensor> llama_weights() {
  const auto weight = [](c10::IntArrayRef sizes) { return at::empty(sizes, at::kMeta); };
  std::vector<at::Tensor> weights(2, weight({128256, 4096}));
  for (int layer = 0; layer < 32; ++layer) {
    weights.insert(weights.end(), 3, weight({14336, 4096}));
    weights.insert(weights.end(), 2, weight({4096, 4096}));
    weights.insert(weights.end(), 2, weight({1024, 4096}));
    weights.insert(weights.end(), 2, weight({4096}));
  }
  return weights;
}

TEST(Owners, KeepShardsEvenWithFewCutsOnManyRanks) {
  const std::vector<at::Tensor> weights = llama_weights();
  for (const int degree : {2, 8, 16, 24, 32, 48, 64}) {
    SCOPED_TRACE(degree);
    Owners owners(degree, /*rank=*/0, /*cuts=*/true);
    owners.add(weights);
    std::vector<std::int64_t> shards(degree);
    for (int weight = 0; weight < std::ssize(weights); ++weight) {
      for (int shard = 0; shard < degree; ++shard) {
        shards[shard] += owners.part_of(weights[weight], weight, shard).numel();
      }
    }
    const std::int64_t mean = std::reduce(shards.begin(), shards.end()) / degree;
    EXPECT_LE(std::ranges::max(shards), mean + (mean / 8));
    EXPECT_LE(std::ranges::count(owners.all(), Owners::kAllShards), 16);
  }
}

}  // namespace
}  // namespace refleet::detail
