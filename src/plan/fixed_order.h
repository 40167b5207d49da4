// Chooses which saved values to drop, for a step that will repeat a trace in its own order.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// A dropped value is made again when backward asks for it, or on the way to another.
enum class EvictionChoice : std::uint8_t { kKeep, kEvictOnce, kEvictAlways };

struct EvictionPlan {
  /// By value.
  std::vector<EvictionChoice> fates;
  Bytes peak = 0;
  /// Of the repeated calls alone.
  double cost = 0;
};

EvictionPlan simulate_drops(const Trace& trace, std::vector<EvictionChoice> fates);

/// The cheapest plan found that keeps the budget, or else the smallest. `work` bounds the events
/// and calls that the search simulates.
EvictionPlan choose_drops(const Trace& trace, Bytes budget, std::int64_t work);

}  // namespace refleet::detail::plan
