// Eviction choices, against sums worked out in advance and an exhaustive search.
#include "plan/eviction.h"

#include <gtest/gtest.h>

#include <limits>

#include "plan/random.h"

namespace refleet::detail::plan {
namespace {

using Kind = Trace::Event::Kind;

/// Call i makes value i from value i - 1. Backward uses each once, with no memory of its own.
Trace chain(const std::vector<Bytes>& sizes, const std::vector<double>& costs,
            Bytes loss_workspace) {
  Trace trace;
  Bytes live = 0;
  const auto add = [&](Kind kind, int id, Bytes extra = 0) {
    trace.events.push_back({.kind = kind, .id = id, .bytes = live, .peak = live + extra});
  };
  const auto count = static_cast<int>(sizes.size());
  for (int id = 0; id < count; ++id) {
    trace.values.push_back({.bytes = sizes[id], .producer = id});
    trace.calls.push_back({.cost = costs[id], .outputs = {id}});
    live += sizes[id];
    add(Kind::kCall, id);
    if (id > 0) {
      trace.calls[id].inputs = {id - 1};
      add(Kind::kIdle, id - 1);
    }
  }
  add(Kind::kIdle, count - 1, loss_workspace);
  for (int id = count; id-- > 0;) {
    add(Kind::kUse, id);
    live -= sizes[id];
    add(Kind::kFree, id);
  }
  return trace;
}

TEST(FixedOrder, SimulatesWhatEachChoiceCosts) {
  using enum EvictionChoice;
  const Trace trace = chain({10, 20, 40}, {1, 2, 4}, 100);
  const auto outcome = [&](std::vector<EvictionChoice> choices) {
    const EvictionPlan plan = simulate_evictions(trace, std::move(choices));
    return std::pair(plan.peak, plan.cost);
  };
  EXPECT_EQ(outcome({kKeep, kKeep, kKeep}), std::pair(Bytes{170}, 0.0));
  EXPECT_EQ(outcome({kKeep, kEvictOnce, kKeep}), std::pair(Bytes{150}, 2.0));
  EXPECT_EQ(outcome({kEvictOnce, kEvictOnce, kEvictOnce}), std::pair(Bytes{100}, 7.0));
  EXPECT_EQ(outcome({kEvictAlways, kEvictAlways, kEvictAlways}),
            std::pair(Bytes{100}, 7.0 + 3 + 1));
}

TEST(FixedOrder, ComesNearTheBestOfAllChoices) {
  constexpr int kValues = 7;
  constexpr int kChoices = 2187;
  Random random(1);
  for (int round = 0; round < 20; ++round) {
    std::vector<Bytes> sizes;
    std::vector<double> costs;
    for (int id = 0; id < kValues; ++id) {
      sizes.push_back(10 + random.below(30));
      costs.push_back(1 + random.below(9));
    }
    const Trace trace = chain(sizes, costs, 60);
    const Bytes budget = trace.events[2 * kValues - 1].peak * (55 + round * 2) / 100;
    double best = std::numeric_limits<double>::infinity();
    for (int choice = 0; choice < kChoices; ++choice) {
      std::vector<EvictionChoice> choices;
      for (int rest = choice; std::ssize(choices) < kValues; rest /= 3) {
        choices.push_back(static_cast<EvictionChoice>(rest % 3));
      }
      const EvictionPlan plan = simulate_evictions(trace, choices);
      best = plan.peak <= budget ? std::min(best, plan.cost) : best;
    }
    const EvictionPlan found = choose_evictions(trace, budget, 1'000'000);
    EXPECT_LE(found.peak, budget);
    EXPECT_LE(found.cost, 1.2 * best) << round;
  }
}

}  // namespace
}  // namespace refleet::detail::plan
