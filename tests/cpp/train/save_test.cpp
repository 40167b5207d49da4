#include <unistd.h>

#include <filesystem>

#include "support/twins.h"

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

TEST_F(Save, KeepsARateThatIsSetAfterLoadingAndTheTypeOfAList) {
  torch::nn::Sequential model = make_mlp();
  auto optimizer =
      distributed_optimizer(std::make_unique<optim::SGD>(model->parameters(), 0.02), {}, model);
  save(folder, model, optimizer, {{"order", std::vector<std::int64_t>{2, 0}}});
  auto resumed =
      distributed_optimizer(std::make_unique<optim::SGD>(model->parameters(), 0.1), {}, model);
  EXPECT_THAT(load(folder, model, resumed)["order"].toIntVector(), testing::ElementsAre(2, 0));
  resumed.param_groups()[0].options().set_lr(0);
  const at::Tensor before = model->parameters()[0].detach().clone();
  train(model, resumed, 1);
  EXPECT_TRUE(model->parameters()[0].equal(before));
}

TEST_F(Save, RefusesAnOptimizerThatSavesNothing) {
  struct Forgetful : optim::Optimizer {
    explicit Forgetful(const std::vector<at::Tensor>& weights)
        : Optimizer(weights, std::make_unique<optim::SGDOptions>(0.1)) {}
    at::Tensor step(LossClosure /*closure*/) override { return {}; }
  };
  torch::nn::Sequential model = make_mlp();
  const auto refusal = ThrowsMessage<std::invalid_argument>(HasSubstr("Override its save()"));
  EXPECT_THAT([&] { save(folder, model, Forgetful(model->parameters())); }, refusal);
  const auto wrapped =
      distributed_optimizer(std::make_unique<Forgetful>(model->parameters()), {}, model);
  EXPECT_THAT([&] { save(folder, model, wrapped); }, refusal);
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

}  // namespace
}  // namespace refleet::tests
