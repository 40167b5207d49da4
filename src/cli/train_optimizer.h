// The optimizer that `refleet train` puts under its strategy.
#pragma once

#include <refleet/strategy.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "cli/train_command.h"

namespace refleet::cli {

/// Its learning rate is the schedule's highest.
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::vector<at::Tensor>& parameters,
                                                        const DistributedStrategy& strategy,
                                                        const TrainOptions& options);

/// Of the highest rate. It warms up, then falls in a line to a tenth.
double share_of_rate(std::int64_t step, std::int64_t decay_steps);

}  // namespace refleet::cli
