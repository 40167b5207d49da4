#include "plan/fragmentation.h"

#include <gtest/gtest.h>

#include <array>

namespace refleet::detail::plan {
namespace {

constexpr Bytes kUnit = 2 << 20;

/// Value 0 dies while value 1 lies behind it, and then value 2 is made.
Graph chain(Bytes last_units) {
  return {
      .nodes = {{.outputs = {0}}, {.inputs = {0}, .outputs = {1}}, {.inputs = {1}, .outputs = {2}}},
      .values = {{.bytes = 2 * kUnit}, {.bytes = 3 * kUnit}, {.bytes = last_units * kUnit}}};
}

Bytes reserved_units(const Graph& graph, Bytes segment_units) {
  return reserved_bytes(graph, given_order(graph), std::array{segment_units * kUnit}) / kUnit;
}

TEST(Fragmentation, AFreedBlockServesOneThatIsNoLarger) {
  EXPECT_EQ(reserved_units(chain(2), 5), 5);
}

TEST(Fragmentation, GapsThatDoNotTouchCannotServeTogether) {
  EXPECT_EQ(reserved_units(chain(3), 6), 9);
}

TEST(Fragmentation, AResultThatOverwritesNeedsNoBlock) {
  Graph graph = chain(3);
  graph.nodes[2].overwrites = {{.candidates = {1}, .output = 2}};
  EXPECT_EQ(reserved_units(graph, 6), 6);
}

TEST(Fragmentation, NeighboursJoinWhenFreed) {
  Graph graph = chain(1);
  graph.nodes[2].outputs = {};
  graph.nodes.push_back({.outputs = {2}});
  graph.values[2].bytes = 6 * kUnit;
  EXPECT_EQ(reserved_units(graph, 6), 6);
}

}  // namespace
}  // namespace refleet::detail::plan
