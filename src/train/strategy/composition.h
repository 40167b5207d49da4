// Which of a strategy's switches are in force, and which cannot be.
#pragma once

#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace refleet::detail {

struct Composition {
  DistributedStrategy requested;
  /// The same, with the inactive switches off.
  DistributedStrategy strategy;
  /// Outermost first.
  std::vector<std::string> applied;
  /// By switch: why it has nothing to do.
  std::map<std::string, std::string> inactive;
};

/// Throws std::invalid_argument for a setting out of range, and for switches that do not combine.
Composition compose(const DistributedStrategy& strategy, int ranks);

/// Throws std::invalid_argument if the optimizer, as it is now set, cannot serve the switches.
void require_suitable(const Composition& composition, std::optional<double> max_grad_norm,
                      const OptimizerAdapter& adapter, const std::vector<ParameterGroup>& groups);

/// Throws std::invalid_argument, naming a switch that is on and does nothing without an optimizer.
void require_no_optimizer_switch(const DistributedStrategy& strategy);

}  // namespace refleet::detail
