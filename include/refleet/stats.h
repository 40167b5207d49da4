// What DistributedOptimizer::stats() returns.
#pragma once

#include <cstdint>
#include <optional>

namespace refleet {

/// A distributed optimizer's counters.
struct OptimizerStats {
  /// Whether the latest step changed the weights. Step a learning-rate scheduler only then.
  bool updated = false;
  /// The number of weight updates so far.
  std::int64_t updates = 0;
  /// The number of updates skipped because a gradient was not finite.
  std::int64_t skipped_steps = 0;
  /// The current loss scale, or 1 without loss scaling.
  double loss_scale = 1;
  /// The gradient norm of the latest update, even a skipped one: unscaled, and before clipping.
  std::optional<double> grad_norm{};
  /// The bytes that this rank has passed to all-reduce and all-gather since set-up.
  std::int64_t bytes_sent = 0;
};

}  // namespace refleet
