#include <gmock/gmock.h>
#include <refleet/refleet.h>
#include <torch/torch.h>

#include <memory>
#include <sstream>

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

nn::Sequential make_net() {
  torch::manual_seed(0);
  return nn::Sequential(nn::Linear(8, 8), nn::LayerNorm(nn::LayerNormOptions({8})), nn::Tanh(),
                        nn::Linear(8, 8));
}

at::Tensor loss_of(nn::Sequential& net, const at::Tensor& x) {
  return net->forward(x).to(at::kFloat).sub(x).square().mean();
}

at::Tensor weights_of(const nn::Sequential& net) {
  std::vector<at::Tensor> flat;
  for (const at::Tensor& weight : net->parameters()) {
    flat.push_back(weight.detach().flatten().to(at::kFloat));
  }
  return at::cat(flat);
}

TEST(DistributedOptimizer, SchedulersGroupsAndMergeEqualOneBigBatch) {
  nn::Sequential net = make_net();
  nn::Sequential plain = make_net();
  refleet::DistributedStrategy strategy;
  strategy.gradient_merge = true;
  strategy.gradient_merge_configs.k_steps = 2;
  auto made = refleet::distributed_optimizer(std::make_unique<optim::Adam>(net[0]->parameters()),
                                             strategy, net, {.max_grad_norm = 0.1});
  refleet::DistributedOptimizer optimizer = std::move(made);
  optim::Adam expected(plain[0]->parameters());
  optimizer.add_param_group({net[3]->parameters(), std::make_unique<optim::AdamOptions>(0.05)});
  expected.add_param_group({plain[3]->parameters(), std::make_unique<optim::AdamOptions>(0.05)});
  for (const auto& each : {net, plain}) {
    for (const at::Tensor& weight : each->ptr(1)->parameters()) {
      weight.set_requires_grad(false);
    }
  }
  optim::StepLR schedule(optimizer, 1, 0.5);
  optim::StepLR expected_schedule(expected, 1, 0.5);
  for (int update = 0; update < 5; ++update) {
    const at::Tensor x = torch::randn({10, 8});
    EXPECT_FALSE(optimizer.minimize(loss_of(net, x.slice(0, 0, 3)), 3));
    EXPECT_TRUE(optimizer.minimize(loss_of(net, x.slice(0, 3)), 7));
    loss_of(plain, x).backward();
    nn::utils::clip_grad_norm_(plain->parameters(), 0.1);
    expected.step();
    expected.zero_grad();
    schedule.step();
    expected_schedule.step();
  }
  EXPECT_TRUE(at::allclose(weights_of(net), weights_of(plain), 1e-5, 1e-6));
}

TEST(DistributedOptimizer, EagerAndProgramAgreeOnALongChain) {
  const auto train = [](bool compiled) {
    nn::Sequential net = make_net();
    const refleet::DistributedStrategy strategy{
        .amp = true,
        .amp_configs = {.incr_every_n_steps = 2, .use_pure_fp16 = true},
        .recompute = true,
        .gradient_merge = true,
        .gradient_merge_configs = {.k_steps = 2},
        .lamb = true};
    auto optimizer = refleet::distributed_optimizer(
        std::make_unique<optim::Adam>(net->parameters()), strategy, net);
    EXPECT_THAT(optimizer.applied(), ElementsAre("gradient_merge", "amp", "recompute", "lamb"));
    const auto loss_fn = [&](const at::Tensor& x) {
      return refleet::recompute([&](const at::Tensor& inner) { return loss_of(net, inner); }, x);
    };
    auto step = refleet::compile(loss_fn, net, {.optimizer = optimizer});
    for (int count = 1; count <= 21; ++count) {
      const at::Tensor x = torch::randn({4, 8});
      if (compiled) {
        step.weighted(count, x);
        continue;
      }
      const at::Tensor loss = [&] {
        const auto autocast = optimizer.autocast();
        return loss_fn(x);
      }();
      optimizer.minimize(loss, count);
    }
    optimizer.flush();
    EXPECT_EQ(optimizer.stats().updates + optimizer.stats().skipped_steps, 11);
    EXPECT_EQ(net[0]->parameters()[0].scalar_type(), at::kHalf);
    EXPECT_EQ(net[1]->parameters()[0].scalar_type(), at::kFloat);
    return weights_of(net);
  };
  const at::Tensor eager = train(false);
  EXPECT_TRUE(eager.equal(train(true)));
  EXPECT_FALSE(at::allclose(eager, weights_of(make_net()), 0, 1e-3));
}

TEST(DistributedOptimizer, KeepsTheOptionsOfAnyOptimizer) {
  nn::Sequential net = make_net();
  auto optimizer = refleet::distributed_optimizer(
      std::make_unique<refleet::Lamb>(net[0]->parameters(), refleet::LambOptions(0.1)), {}, net);
  optimizer.add_param_group({net[3]->parameters(), std::make_unique<refleet::LambOptions>(0.5)});
  optimizer.minimize(loss_of(net, torch::randn({4, 8})));
  std::stringstream file;
  torch::save(optimizer, file);
  optimizer.param_groups()[1].options().set_lr(0);
  torch::load(optimizer, file);
  EXPECT_EQ(optimizer.param_groups()[1].options().get_lr(), 0.5);
}

TEST(DistributedOptimizer, LbfgsIsThePlainOne) {
  nn::Sequential net = make_net();
  nn::Sequential plain = make_net();
  auto optimizer =
      refleet::distributed_optimizer(std::make_unique<optim::LBFGS>(net->parameters()), {}, net);
  optim::LBFGS expected(plain->parameters());
  const at::Tensor x = torch::randn({16, 8});
  const auto train = [&](nn::Sequential& model, optim::Optimizer& each) {
    each.step([&] {
      each.zero_grad();
      at::Tensor loss = loss_of(model, x);
      loss.backward();
      return loss;
    });
    return weights_of(model);
  };
  EXPECT_TRUE(train(net, optimizer).equal(train(plain, expected)));
}

TEST(DistributedOptimizer, ExclusionsTakePaddlesNames) {
  const auto trained = [](const std::vector<std::string>& excluded) {
    nn::Sequential net = make_net();
    auto optimizer = refleet::distributed_optimizer(
        std::make_unique<optim::SGD>(net->parameters(), 0.1),
        {.lars = true, .lars_configs = {.exclude_from_weight_decay = excluded}}, net);
    optimizer.minimize(loss_of(net, torch::randn({4, 8})));
    return weights_of(net);
  };
  const at::Tensor weights = trained({"layer_norm_0", "linear_1.b"});
  EXPECT_TRUE(weights.equal(trained({"1.", "3.bias"})));
  EXPECT_FALSE(weights.equal(trained({})));
}

TEST(DistributedOptimizer, RefusesWhatCannotWork) {
  nn::Sequential net = make_net();
  const auto make = [&](const refleet::DistributedStrategy& strategy) {
    return refleet::distributed_optimizer(std::make_unique<optim::SGD>(net->parameters(), 0.1),
                                          strategy, net);
  };
  EXPECT_THAT([&] { make({.lars = true, .lamb = true}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("lars and lamb")));
  EXPECT_THAT([&] { make({.lamb = true}); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("torch::optim::SGD")));
  EXPECT_THAT([&] { refleet::distributed_optimizer(nullptr, {}, net); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("null")));
  auto optimizer = make({.recompute = true, .recompute_configs = {.checkpoints = {"block"}}});
  EXPECT_THAT([&] { optimizer.minimize(loss_of(net, torch::randn({4, 8}))); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("needs a program")));
}

}  // namespace
