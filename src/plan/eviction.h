// Chooses which saved values an eager step should evict: by a plan from the trace of an earlier
// step, or else by a score. Unlike the graph planner, it cannot reorder ops.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// An evicted value is rematerialized when backward needs it, directly or to rebuild another value.
/// kEvictOnce keeps it from then on, and kEvictAlways evicts it whenever it is idle.
enum class EvictionChoice : std::uint8_t { kKeep, kEvictOnce, kEvictAlways };

struct EvictionPlan {
  /// Indexed by value.
  std::vector<EvictionChoice> choices;
  Bytes peak = 0;
  /// The cost of the repeated calls alone.
  double cost = 0;
};

/// The peak and cost of given choices.
EvictionPlan simulate_evictions(const Trace& trace, std::vector<EvictionChoice> choices);

/// The cheapest plan found that keeps the budget, or else the smallest. `work` bounds the events
/// and calls that the search simulates.
EvictionPlan choose_evictions(const Trace& trace, Bytes budget, std::int64_t work);

/// A value's eviction score; the lowest is evicted first. As in Dynamic Tensor Rematerialization
/// (Kirisame et al., ICLR 2021), it counts the evicted calls on both sides, which leaves evenly
/// spaced checkpoints. In place of that paper's staleness it uses `distance`: the number of calls
/// that backward must pass before it needs the value.
template <typename IsAbsent>
double eviction_score(const Trace& trace, ValueId value, std::int64_t distance,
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
