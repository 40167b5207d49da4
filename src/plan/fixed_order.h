// Chooses which saved values an eager step should evict, from the trace of an earlier step. Unlike
// the graph planner, it cannot reorder ops.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// An evicted value is rematerialized when backward needs it, directly or to rebuild another value.
/// kEvictOnce keeps it from then on, and kEvictAlways evicts it whenever it is idle.
enum class EvictionChoice : std::uint8_t { kKeep, kEvictOnce, kEvictAlways };

struct EvictionPlan {
  /// Indexed by value.
  std::vector<EvictionChoice> fates;
  Bytes peak = 0;
  /// The cost of the repeated calls alone.
  double cost = 0;
};

/// The peak and cost of given choices.
EvictionPlan simulate_drops(const Trace& trace, std::vector<EvictionChoice> choices);

/// The cheapest plan found that keeps the budget, or else the smallest. `work` bounds the events
/// and calls that the search simulates.
EvictionPlan choose_drops(const Trace& trace, Bytes budget, std::int64_t work);

}  // namespace refleet::detail::plan
