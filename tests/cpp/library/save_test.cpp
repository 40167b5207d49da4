#include <unistd.h>

#include <filesystem>
#include <random>

#include "fleet/state_file.h"
#include "fleet/state_tree.h"
#include "twins.h"

namespace refleet::tests {
namespace {

namespace optim = torch::optim;
using testing::HasSubstr;
using testing::ThrowsMessage;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(torch::nn::Sequential&)>;

class Save : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  static void train(torch::nn::Sequential& model, optim::Optimizer& optimizer, int steps) {
    for (; steps > 0; --steps) {
      squared(model, rows(16)).backward();
      optimizer.step();
      optimizer.zero_grad();
    }
  }

  void expect_to_resume(const MakeOptimizer& make) const {
    torch::nn::Sequential model = make_mlp();
    const auto optimizer = make(model);
    train(model, *optimizer, 3);
    optimizer->param_groups()[0].options().set_lr(0.02);
    save(folder, model, *optimizer, {{"epoch", 3}, {"order", torch::arange(4)}});
    train(model, *optimizer, 3);
    const std::vector<at::Tensor> expected = state_of(*model);

    torch::nn::Sequential resumed = make_mlp();
    const auto other = make(resumed);
    train(resumed, *other, 2);
    Extra extra = load(folder, resumed, *other);
    train(resumed, *other, 3);
    expect_same(state_of(*resumed), expected);
    EXPECT_EQ(extra["epoch"].toInt(), 3);
    EXPECT_TRUE(extra["order"].toTensor().equal(torch::arange(4)));
  }

  std::filesystem::path folder = testing::TempDir() + "refleet_save_" + std::to_string(getpid());
};

TEST_F(Save, ResumesEachKindOfOptimizerBitForBit) {
  expect_to_resume([](auto& model) { return std::make_unique<optim::Adam>(model->parameters()); });
  expect_to_resume([](auto& model) { return std::make_unique<Lamb>(model->parameters()); });
  expect_to_resume([](auto& model) {
    return std::make_unique<optim::SGD>(model->parameters(), optim::SGDOptions(0.1).momentum(0.9));
  });
  expect_to_resume([](auto& model) {
    return std::make_unique<DistributedOptimizer>(distributed_optimizer(
        std::make_unique<optim::Adam>(model->parameters()),
        {.gradient_merge = true, .gradient_merge_configs = {.k_steps = 2}, .lamb = true}, model));
  });
}

TEST_F(Save, RefusesAnotherModelOrOptimizerAndLoadsWeightsAlone) {
  torch::nn::Sequential model = make_mlp();
  optim::Adam adam(model->parameters());
  train(model, adam, 1);
  save(folder, model, adam);
  torch::nn::Sequential other = make_mlp();
  optim::SGD sgd(other->parameters(), 0.1);
  EXPECT_THAT([&] { load(folder, other, sgd); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("has `C++ Adam`")));
  EXPECT_THAT([&] { load(folder, make_mlp(3)); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("which the model has not")));
  load(folder, other);
  expect_same(state_of(*other), state_of(*model));
}

/// In a file, checksums stop such damage before it reaches the parsers.
TEST(StateIndex, DamagedBytesAreReadOrRefused) {
  std::vector<at::Tensor> tensors;
  const c10::Dict<std::string, std::vector<std::int64_t>> dict;
  const detail::RankIndex index{
      .tree = detail::encode_tree(std::tuple(1.5, "text", torch::ones({2, 3}), dict), tensors),
      .tensors = {detail::StoredTensor::of(torch::ones({2, 3}))}};
  const std::string whole = index.encode();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  constexpr int kRounds = 20'000;
  for (int round = 0; round < kRounds; ++round) {
    std::string bytes = whole;
    for (std::uint32_t edits = 1 + (random() % 3); edits > 0; --edits) {
      bytes[random() % bytes.size()] =
          static_cast<char>(random() % 2 == 0 ? random() : random() % 4);
    }
    try {
      const detail::RankIndex found = detail::RankIndex::decode(bytes);
      detail::decode_tree(found.tree, tensors);
      for (const detail::StoredTensor& tensor : found.tensors) {
        ASSERT_GE(tensor.bytes(), 0);
      }
    } catch (const std::invalid_argument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kRounds / 4);
  EXPECT_LT(refused, kRounds);
}

}  // namespace
}  // namespace refleet::tests
