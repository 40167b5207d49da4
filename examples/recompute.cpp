// Shows each way to choose by hand which activations backward computes again instead of keeping.
// See docs/recompute.md. Run it by itself, or under mpiexec.
#include <refleet/refleet.h>
#include <torch/torch.h>

#include <iostream>

namespace nn = torch::nn;

// NOLINTNEXTLINE(bugprone-exception-escape)
int main() {
  const refleet::Group world = refleet::init();
  torch::manual_seed(0);
  nn::Sequential block(nn::Linear(64, 256), nn::GELU(), nn::Dropout(0.1), nn::Linear(256, 64));
  const at::Tensor x = torch::randn({512, 64});

  // recompute() takes a module or any callable, followed by its arguments.
  at::Tensor h = refleet::recompute(block, x);
  int forwards = 0;
  const auto scaled = [&](const at::Tensor& input, double scale) {
    forwards += refleet::is_recomputing() ? 0 : 1;
    return block->forward(input) * scale;
  };
  h = refleet::recompute({.use_reentrant = true, .offload_indices = {0}}, scaled, h, 0.5);
  h = refleet::recompute_sequential({.segments = 2}, block, h);

  // With `partition`, each process keeps only a slice of the input until backward. The named random
  // stream gives each process a different dropout mask.
  refleet::get_rng_state_tracker().add("own", 1 + world.rank());
  const auto sliced = [&](const at::Tensor& input) {
    const auto stream = refleet::get_rng_state_tracker().rng_state("own");
    return block->forward(input);
  };
  h = refleet::recompute_hybrid({.mp_group = world, .offload = true, .partition = true}, sliced, h);
  h.square().mean().backward();

  // Under compile(), recompute() calls and named checkpoints only mark the ops to be repeated.
  refleet::DistributedStrategy strategy;
  strategy.recompute = true;
  strategy.recompute_configs.checkpoints = {"encoder"};
  const auto loss = [&](at::Tensor input) {
    {
      const refleet::NameScope scope("encoder");
      input = block->forward(input);
    }
    auto kept = refleet::exclude_ops_in_recompute(block);
    return refleet::recompute([&](const at::Tensor& y) { return block->forward(kept(y)); }, input)
        .sum();
  };
  auto step = refleet::compile(loss, block, {.strategy = strategy});
  step(x);
  std::cout << "Counted " << forwards << " forward.\n" << step.report();
  return forwards == 1 && step.report().recomputed_ops > 0 ? 0 : 1;
}
