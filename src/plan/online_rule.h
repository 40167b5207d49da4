// Chooses which saved value to evict when there is no earlier step to plan from.
#pragma once

#include <cmath>
#include <cstdint>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// A value's eviction score; the lowest is evicted first. As in Dynamic Tensor Rematerialization
/// (Kirisame et al., ICLR 2021), it counts the evicted calls on both sides, which leaves evenly
/// spaced checkpoints. In place of that paper's staleness it uses `distance`: the number of calls
/// that backward must pass before it needs the value.
template <typename IsAbsent>
double price_of_dropping(const Trace& trace, ValueId value, std::int64_t distance,
                         const IsAbsent& is_absent, Walker& walker) {
  constexpr std::size_t kMaxCalls = 160;
  double cost = 0;
  for (const NodeId call : walker.calls_behind(trace, value, is_absent, kMaxCalls)) {
    cost += trace.calls[call].cost;
  }
  // The calls ahead run again anyway. Evicting this value only makes their chain longer.
  constexpr double kWeightAhead = 0.25;
  for (const NodeId call : walker.calls_ahead(trace, value, is_absent, kMaxCalls)) {
    cost += kWeightAhead * trace.calls[call].cost;
  }
  return cost / static_cast<double>(trace.values[value].bytes) /
         std::sqrt(static_cast<double>(distance + 1));
}

}  // namespace refleet::detail::plan
