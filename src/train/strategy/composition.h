// Checks a strategy's switches (`amp`, `lars` and so on) against each other and the optimizer, and
// decides which of them take effect.
#pragma once

#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace refleet::detail {

/// The stage of sharding that FSDP2 runs.
inline constexpr int kFullySharded = 3;

struct Composition {
  DistributedStrategy requested;
  /// `requested`, with the inactive switches turned off.
  DistributedStrategy strategy;
  /// The switches that take effect, outermost first.
  std::vector<std::string> applied;
  /// For each switch that is on but has no effect, the reason.
  std::map<std::string, std::string> inactive;
};

/// The half-precision dtype that amp computes in.
c10::ScalarType amp_dtype(const AmpConfigs& configs);
bool scales_loss(const DistributedStrategy& strategy);

inline bool uses_local_sgd(const DistributedStrategy& strategy) {
  return strategy.localsgd || strategy.adaptive_localsgd;
}

/// The number of micro-batches in one update.
inline int cycle_length(const DistributedStrategy& strategy) {
  return strategy.gradient_merge ? strategy.gradient_merge_configs.k_steps : 1;
}

/// Throws std::invalid_argument for a setting out of range, and for switches that do not combine.
/// `can_offload` says that the device has a host to keep tensors on.
Composition compose(const DistributedStrategy& requested, int ranks, bool can_offload);

/// The same for the switches that cannot work on a model that is, or is to be, under FSDP2.
void require_suits_fsdp(const DistributedStrategy& strategy, const OptimizerAdapter& adapter);

/// Throws std::invalid_argument if the optimizer, as it is now set, cannot serve the switches.
void require_suitable(const Composition& composition, std::optional<double> max_grad_norm,
                      const OptimizerAdapter& adapter, const std::vector<ParameterGroup>& groups);

/// Throws std::invalid_argument, naming a switch that is on and does nothing without an optimizer.
void require_no_optimizer_switch(const DistributedStrategy& strategy);

}  // namespace refleet::detail
