#include "cli/train_optimizer.h"

#include <torch/optim/adamw.h>
#include <torch/optim/sgd.h>

#include <algorithm>

namespace refleet::cli {
namespace {

constexpr double kAdamRate = 3e-3;
constexpr double kLambRate = 2e-2;
constexpr double kSgdRate = 0.1;
constexpr double kLarsRate = 2;
constexpr double kMomentum = 0.9;
constexpr double kWeightDecay = 0.01;
constexpr std::int64_t kWarmUpSteps = 10;

}  // namespace

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::vector<at::Tensor>& parameters,
                                                        const DistributedStrategy& strategy,
                                                        const TrainOptions& options) {
  namespace optim = torch::optim;
  if (options.optimizer ? *options.optimizer == "sgd" : strategy.lars || strategy.dgc) {
    // LARS gives the full rate to the weights that it does not decay.
    const bool scales_all = strategy.lars && strategy.lars_configs.lars_weight_decay > 0 &&
                            strategy.lars_configs.exclude_from_weight_decay.empty();
    const double rate = options.learning_rate.value_or(scales_all ? kLarsRate : kSgdRate);
    return std::make_unique<optim::SGD>(parameters, optim::SGDOptions(rate).momentum(kMomentum));
  }
  const double rate = options.learning_rate.value_or(strategy.lamb ? kLambRate : kAdamRate);
  return std::make_unique<optim::AdamW>(
      parameters,
      optim::AdamWOptions(rate).betas({0.9, 0.95}).weight_decay(strategy.lamb ? 0 : kWeightDecay));
}

double share_of_rate(std::int64_t step, std::int64_t decay_steps) {
  const auto now = static_cast<double>(step);
  return std::min(now / kWarmUpSteps,
                  1 - (0.9 * std::min(now / static_cast<double>(decay_steps), 1.0)));
}

}  // namespace refleet::cli
