// Chooses which saved values to drop, for a step that will repeat a trace in its own order.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/trace.h"

namespace refleet::detail::plan {

/// A dropped value is made again when backward asks for it, or on the way to another.
enum class Fate : std::uint8_t { kKeep, kDropOnce, kDropAlways };

struct DropPlan {
  /// By value.
  std::vector<Fate> fates;
  Bytes peak = 0;
  /// Of the repeated calls alone.
  double cost = 0;
};

DropPlan simulate_drops(const Trace& trace, std::vector<Fate> fates);

/// The cheapest plan found that keeps the budget, or else the smallest. `work` bounds the events
/// and calls that the search simulates.
DropPlan choose_drops(const Trace& trace, Bytes budget, std::int64_t work);

}  // namespace refleet::detail::plan
