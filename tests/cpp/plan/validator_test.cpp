#include "plan/validator.h"

#include <gmock/gmock.h>

#include <stdexcept>

namespace refleet::detail::plan {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// a -> b -> c, and d reads a and c.
Graph diamond() {
  return {.nodes = {{.cost = 1, .outputs = {0}},
                    {.cost = 2, .inputs = {0}, .outputs = {1}},
                    {.cost = 4, .inputs = {1}, .outputs = {2}},
                    {.cost = 8, .inputs = {0, 2}, .outputs = {3}}},
          .values = {{.bytes = 100}, {.bytes = 100}, {.bytes = 50}, {.bytes = 1}}};
}

TEST(Validator, MeasuresTheGivenOrder) {
  const Simulation simulation = validate(diamond(), {0, 1, 2, 3});
  EXPECT_EQ(simulation.peak, 250);
  EXPECT_EQ(simulation.cost, 15);
  EXPECT_THAT(simulation.live_at_peak, ElementsAre(0, 1, 2));
}

TEST(Validator, ReadsTheLatestComputation) {
  const Simulation simulation = validate(diamond(), {0, 1, 2, 0, 3});
  EXPECT_EQ(simulation.peak, 200);
  EXPECT_EQ(simulation.cost, 16);
}

TEST(Validator, CountsTemporariesAndPinnedValues) {
  Graph graph = diamond();
  graph.nodes[3].temporary = 7;
  graph.values[1].pinned = true;
  EXPECT_EQ(validate(graph, {0, 1, 2, 3}).peak, 258);
}

TEST(Validator, OverwritesOnlyADyingInput) {
  Graph graph = diamond();
  graph.nodes[1].overwrites = {{.candidates = {0}, .output = 1, .copy_cost = 100}};
  EXPECT_EQ(validate(graph, {0, 1, 2, 3}).cost, 115);
  const Simulation simulation = validate(graph, {0, 1, 2, 0, 3});
  EXPECT_EQ(simulation.peak, 151);
  EXPECT_EQ(simulation.cost, 16);
}

TEST(Validator, RejectsEachBrokenRule) {
  Graph graph = diamond();
  graph.nodes[0].has_side_effect = true;
  graph.nodes.push_back({.after = {2}});
  const auto rejects = [&](const Schedule& schedule, const char* reason) {
    EXPECT_THAT([&] { validate(graph, schedule); },
                ThrowsMessage<std::logic_error>(HasSubstr(reason)));
  };
  rejects({0, 2, 1, 3, 4}, "before it is made");
  rejects({0, 1, 2, 4}, "node 3 never runs");
  rejects({0, 1, 2, 0, 3, 4}, "run-once");
  rejects({0, 1, 4, 2, 3}, "node 4 before node 2");
  rejects({0, 9}, "unknown node");
}

TEST(Graph, CheckNamesTheFault) {
  const auto rejects = [](const auto& damage, const char* reason) {
    Graph graph = diamond();
    damage(graph);
    EXPECT_THAT([&] { check(graph); }, ThrowsMessage<std::invalid_argument>(HasSubstr(reason)));
  };
  rejects([](Graph& graph) { graph.nodes[0].inputs = {3}; }, "no earlier node makes");
  rejects([](Graph& graph) { graph.nodes[1].after = {2}; }, "not before it");
  rejects([](Graph& graph) { graph.nodes[1].cost = -1; }, "cost");
  rejects([](Graph& graph) { graph.values[1].bytes = -1; }, "negative");
  rejects([](Graph& graph) { graph.values.emplace_back(); }, "no node makes value 4");
  rejects([](Graph& graph) { graph.nodes[2].overwrites = {{.candidates = {1}, .output = 2}}; },
          "output's size");
}

}  // namespace
}  // namespace refleet::detail::plan
