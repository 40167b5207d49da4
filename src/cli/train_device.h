// Where `refleet train` runs, and in what precision.
#pragma once

#include <c10/core/Device.h>
#include <refleet/strategy.h>

#include <optional>
#include <string>

#include "cli/train_command.h"

namespace refleet::cli {

/// With no name, the accelerator if there is one. With no index, the ranks of a machine take its
/// devices in turn. Throws std::invalid_argument for a device that is not there.
c10::Device choose_device(const std::optional<std::string>& name);

struct ChosenStrategy {
  DistributedStrategy strategy;
  /// Whether `amp` is on although no file asks for it. A saved state records this under kAmpKey.
  bool adds_amp = false;
};

inline constexpr const char* kAmpKey = "adds_amp";

/// The file's strategy. Unless that sets `amp`, a new run on an accelerator is in bfloat16, and a
/// resumed run goes on as it began.
ChosenStrategy choose_strategy(const TrainOptions& options, c10::Device device);

}  // namespace refleet::cli
