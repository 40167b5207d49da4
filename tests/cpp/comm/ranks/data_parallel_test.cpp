#include <gmock/gmock.h>
#include <refleet/refleet.h>
#include <torch/torch.h>
#include <unistd.h>

#include <filesystem>
#include <memory>

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;

constexpr std::int64_t kWidth = 128;

nn::Sequential make_net(int seed) {
  torch::manual_seed(seed);
  nn::Sequential net(nn::Linear(kWidth, kWidth), nn::Tanh(), nn::Linear(kWidth, kWidth));
  return net;
}

at::Tensor loss_of(nn::Sequential& net, const at::Tensor& x) {
  return net->forward(x).sub(x).square().mean();
}

std::unique_ptr<optim::SGD> sgd(const nn::Sequential& net) {
  return std::make_unique<optim::SGD>(net->parameters(), optim::SGDOptions(0.5).momentum(0.9));
}

at::Tensor train(refleet::DistributedStrategy strategy, bool compiled) {
  const refleet::Group world = refleet::init();
  nn::Sequential net = make_net(world.rank());
  strategy.fuse_all_reduce_ops = false;
  auto optimizer = refleet::distributed_optimizer(sgd(net), strategy, net);
  auto step = refleet::compile([&](const at::Tensor& x) { return loss_of(net, x); }, net,
                               {.optimizer = &optimizer});
  torch::manual_seed(7);
  for (int count = 0; count < 6; ++count) {
    const at::Tensor x = torch::randn({world.size(), 4, kWidth})[world.rank()];
    if (compiled) {
      step(x);
    } else {
      optimizer.minimize(loss_of(net, x));
    }
  }
  optimizer.synchronize();
  return nn::utils::parameters_to_vector(net->parameters()).detach();
}

at::Tensor train_in_one_process() {
  nn::Sequential net = make_net(0);
  const auto optimizer = sgd(net);
  torch::manual_seed(7);
  for (int count = 0; count < 6; ++count) {
    loss_of(net, torch::randn({refleet::init().size(), 4, kWidth})).backward();
    optimizer->step();
    optimizer->zero_grad();
  }
  return nn::utils::parameters_to_vector(net->parameters()).detach();
}

TEST(DataParallel, EqualsOneProcess) {
  const at::Tensor expected = train_in_one_process();
  EXPECT_TRUE(at::allclose(train({}, false), expected, 0, 1e-6));
  // With momentum SGD, averaging weights at every step is averaging gradients.
  EXPECT_TRUE(at::allclose(train({.localsgd = true}, false), expected, 0, 1e-6));
  EXPECT_TRUE(at::allclose(train({.fp16_allreduce = true}, false), expected, 0, 1e-4));
}

TEST(DataParallel, EagerAndProgramAgreeAndRanksEndEqual) {
  for (const refleet::DistributedStrategy& strategy : std::vector<refleet::DistributedStrategy>{
           {},
           {.lars = true, .fp16_allreduce = true},
           {.dgc = true, .dgc_configs = {.rampup_begin_step = 2}},
           {.localsgd = true, .localsgd_configs = {.k_steps = 3}}}) {
    const at::Tensor weights = train(strategy, false);
    EXPECT_TRUE(weights.equal(train(strategy, true))) << strategy;
    EXPECT_TRUE(refleet::init().all_gather(weights).eq(weights).all().item<bool>()) << strategy;
  }
}

refleet::DistributedStrategy sharded(int stage) {
  return {.sharding = stage > 0,
          .sharding_configs = {.sharding_degree = refleet::init().size(), .stage = stage}};
}

TEST(DataParallel, ShardingChangesNoBit) {
  const at::Tensor expected = train({}, false);
  for (const int stage : {1, 2}) {
    EXPECT_TRUE(train(sharded(stage), false).equal(expected));
    EXPECT_TRUE(train(sharded(stage), true).equal(expected));
  }
  EXPECT_THAT([] { train(sharded(3), false); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("only Python")));
}

/// Each entry of `stages` is a new job, which resumes from the one before.
template <typename Optimizer>
at::Tensor train_through(const std::vector<int>& stages) {
  const at::Tensor process = torch::tensor(static_cast<std::int64_t>(getpid()));
  refleet::init().broadcast(process);
  const std::filesystem::path folder =
      std::filesystem::temp_directory_path() / c10::str("refleet-", process.item<std::int64_t>());
  nn::Sequential net;
  for (int job = 0; const int stage : stages) {
    net = make_net(job);
    auto optimizer = refleet::distributed_optimizer(std::make_unique<Optimizer>(net->parameters()),
                                                    sharded(stage), net);
    if (job > 0) {
      refleet::load(folder, net, optimizer);
    }
    torch::manual_seed(job++);
    loss_of(net, torch::randn({refleet::init().size(), 4, kWidth})[refleet::init().rank()])
        .backward();
    optimizer.step();
    refleet::save(folder, net, optimizer);
  }
  if (refleet::init().rank() == 0) {
    std::filesystem::remove_all(folder);
  }
  return nn::utils::parameters_to_vector(net->parameters()).detach();
}

TEST(DataParallel, AShardedJobResumesAtAnyStage) {
  const std::vector<int> stages{2, 1, 0, 2};
  const std::vector<int> plain(stages.size(), 0);
  EXPECT_TRUE(train_through<optim::AdamW>(stages).equal(train_through<optim::AdamW>(plain)));
  EXPECT_TRUE(train_through<refleet::Lamb>(stages).equal(train_through<refleet::Lamb>(plain)));
}

TEST(DataParallel, LibTorchClipsShardedGradients) {
  const auto clipped_norm = [](int stage) {
    nn::Sequential net = make_net(0);
    auto optimizer = refleet::distributed_optimizer(sgd(net), sharded(stage), net);
    torch::manual_seed(refleet::init().rank());
    optimizer.backward(loss_of(net, torch::randn({4, kWidth})));
    const double before = nn::utils::clip_grad_norm_(net->parameters(), 0.01);
    optimizer.step();
    EXPECT_NEAR(optimizer.stats().grad_norm.value_or(0), 0.01, 1e-6);
    return before;
  };
  EXPECT_NEAR(clipped_norm(2), clipped_norm(0), 1e-6);
}

TEST(DataParallel, RanksThatDifferAllThrow) {
  EXPECT_THAT([] { train({.lars = refleet::init().rank() == 1}, false); },
              testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("lars: true")));
}

}  // namespace
