// Turns the flags of `refleet train` into a device, a strategy, a budget and an optimizer.
#pragma once

#include <c10/core/Device.h>
#include <refleet/strategy.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <vector>

#include "cli/commands.h"

namespace refleet::cli {

/// Defaults to the accelerator, if there is one. Without an index in `name`, the ranks of a machine
/// take its devices in turn. Throws std::invalid_argument for a missing device.
c10::Device choose_device(const std::optional<std::string>& name);

struct ChosenStrategy {
  DistributedStrategy strategy;
  /// Whether `amp` is on although no file asks for it. A saved state records this under kAmpKey.
  bool adds_amp = false;
};

inline constexpr const char* kAmpKey = "adds_amp";

/// Loads --strategy. Unless the file sets `amp`, a new run on an accelerator uses bfloat16, and a
/// resumed run keeps the precision that it began with.
ChosenStrategy choose_strategy(const TrainOptions& options, c10::Device device);

/// --memory-budget, or else the strategy's budget or checkpoints, or else 50%. With short rows it
/// is "min" instead, since the gradients alone may then take more than half of the peak.
Budget choose_budget(const TrainOptions& options, const DistributedStrategy& strategy,
                     bool has_short_rows);

/// The optimizer's learning rate is the highest of the schedule.
std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::vector<at::Tensor>& parameters,
                                                        const DistributedStrategy& strategy,
                                                        const TrainOptions& options);

}  // namespace refleet::cli
