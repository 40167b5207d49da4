#pragma once

#include <cstdint>
#include <optional>

namespace refleet {

/// A distributed optimizer's counters.
struct OptimizerStats {
  /// Whether the latest step changed the weights. Step a scheduler only then.
  bool updated = false;
  std::int64_t updates = 0;
  /// Updates left out because a gradient was not finite.
  std::int64_t skipped_steps = 0;
  double loss_scale = 1;
  /// Of the latest update, taken or skipped: unscaled, and before clipping.
  std::optional<double> grad_norm{};
  /// What this rank has handed to all-reduce and all-gather since set-up.
  std::int64_t bytes_sent = 0;
};

}  // namespace refleet
