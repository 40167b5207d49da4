// Which saved value to drop, for a step whose future is not known.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// The lowest price goes first. As in Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021)
/// it counts the absent calls on both sides, which leaves evenly spaced checkpoints. In place of
/// staleness it takes `distance`, the calls that backward has yet to pass before it needs the
/// value.
template <typename IsAbsent>
double price_of_dropping(const Trace& trace, ValueId value, std::int64_t distance,
                         const IsAbsent& is_absent, Walker& walker) {
  constexpr std::size_t kMostCalls = 160;
  double cost = 0;
  for (const NodeId call : walker.calls_behind(trace, value, is_absent, kMostCalls)) {
    cost += trace.calls[call].cost;
  }
  // They run again anyway. Without this value, only their chain grows longer.
  constexpr double kWeightAhead = 0.25;
  for (const NodeId call : walker.calls_ahead(trace, value, is_absent, kMostCalls)) {
    cost += kWeightAhead * trace.calls[call].cost;
  }
  return cost / static_cast<double>(trace.values[value].bytes) /
         std::sqrt(static_cast<double>(distance + 1));
}

}  // namespace refleet::detail::plan
