// Trains a small convolutional network with mixed precision, LARS and a memory budget.
// Run it by itself, or under mpiexec for data parallelism.
#include <refleet/refleet.h>
#include <torch/torch.h>

#include <iostream>
#include <memory>
#include <utility>

namespace nn = torch::nn;

/// Returns noisy pictures that each have one bright quarter, and labels that say which quarter.
std::pair<at::Tensor, at::Tensor> draw_batch() {
  const at::Tensor labels = torch::randint(4, {16}, torch::kLong);
  const at::Tensor quarters = torch::one_hot(labels, 4).view({-1, 1, 2, 2});
  return {quarters.repeat_interleave(8, 2).repeat_interleave(8, 3) + torch::randn({16, 3, 16, 16}),
          labels};
}

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() {
  const refleet::Group world = refleet::init();
  torch::manual_seed(world.rank());
  nn::Sequential net;
  for (const int channels : {3, 8, 8, 8}) {
    net->push_back(nn::Conv2d(nn::Conv2dOptions(channels, 8, 3).padding(1).bias(false)));
    net->push_back(nn::BatchNorm2d(8));
    net->push_back(nn::ReLU());
  }
  net->push_back(nn::AdaptiveAvgPool2d(2));
  net->push_back(nn::Flatten());
  net->push_back(nn::Linear(32, 4));

  // The budget of 75% is a share of the memory that the step would need without refleet.
  const refleet::DistributedStrategy strategy{.amp = true,
                                              .amp_configs = {.dtype = "bfloat16"},
                                              .recompute = true,
                                              .recompute_configs = {.memory_budget = "75%"},
                                              .lars = true,
                                              .lars_configs = {.lars_coeff = 0.02}};
  auto optimizer = refleet::distributed_optimizer(
      std::make_unique<torch::optim::SGD>(net->parameters(),
                                          torch::optim::SGDOptions(1).momentum(0.9)),
      strategy, net);
  // With an optimizer, each call of `step` runs forward, backward and the update of the weights.
  auto step = refleet::compile(
      [&](const at::Tensor& pictures, const at::Tensor& labels) {
        return torch::cross_entropy_loss(net->forward(pictures), labels);
      },
      net, {.optimizer = optimizer});

  double loss = 0;
  for (int number = 0; number < 20; ++number) {
    const auto [pictures, labels] = draw_batch();
    loss = step(pictures, labels).item<double>();
  }
  optimizer.synchronize();  // Averages batch norm's statistics over the processes.
  if (world.rank() == 0) {
    std::cout << step.report() << "Loss " << loss << " on " << world.size() << " ranks.\n";
  }
  return loss < 0.5 && step.report().recomputed_ops > 0 ? 0 : 1;
}
