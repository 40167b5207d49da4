#include "plan/graph.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "base/format.h"

namespace refleet::detail::plan {
namespace {

template <typename... Args>
void expect(bool holds, FormatString<Args...> pattern, Args&&... args) {
  if (!holds) {
    throw std::invalid_argument(format(pattern, std::forward<Args>(args)...));
  }
}

bool contains(const std::vector<ValueId>& values, ValueId value) {
  return std::ranges::find(values, value) != values.end();
}

void check_sizes(const Graph& graph) {
  Bytes total = 0;
  const auto add = [&](Bytes bytes) {
    expect(bytes >= 0, "a size is negative: {}", bytes);
    expect(bytes <= kMaxTotalBytes - total, "the sizes add up to more than {}", kMaxTotalBytes);
    total += bytes;
  };
  for (const Value& value : graph.values) {
    add(value.bytes);
  }
  for (const Node& node : graph.nodes) {
    add(node.temporary);
  }
}

void check_overwrites(const Graph& graph, NodeId id) {
  const Node& node = graph.nodes[id];
  std::vector<ValueId> claimed;
  const auto claim = [&](ValueId value) {
    expect(!contains(claimed, value), "node {} has value {} in two overwrites", id, value);
    claimed.push_back(value);
  };
  for (const Overwrite& overwrite : node.overwrites) {
    expect(contains(node.outputs, overwrite.output), "node {} overwrites for no output", id);
    claim(overwrite.output);
    for (const ValueId input : overwrite.candidates) {
      expect(contains(node.inputs, input) &&
                 graph.values[input].bytes == graph.values[overwrite.output].bytes,
             "node {} overwrites value {}, which is not an input of the output's size", id, input);
      claim(input);
    }
  }
}

}  // namespace

Topology::Topology(const Graph& graph)
    : producer(graph.values.size()),
      consumers(graph.values.size()),
      predecessors(graph.nodes.size()),
      successors(graph.nodes.size()) {
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    std::vector<NodeId>& earlier = predecessors[id];
    earlier = node.after;
    for (const ValueId input : node.inputs) {
      earlier.push_back(producer[input]);
      if (consumers[input].empty() || consumers[input].back() != id) {
        consumers[input].push_back(id);
      }
    }
    std::ranges::sort(earlier);
    earlier.erase(std::ranges::unique(earlier).begin(), earlier.end());
    for (const NodeId predecessor : earlier) {
      successors[predecessor].push_back(id);
    }
    for (const ValueId output : node.outputs) {
      producer[output] = id;
    }
  }
}

void check(const Graph& graph) {
  expect(std::ssize(graph.nodes) <= kMaxNodes, "the graph has {} nodes; the limit is {}",
         graph.nodes.size(), kMaxNodes);
  check_sizes(graph);
  std::vector<bool> made(graph.values.size());
  const auto exists = [&](ValueId value) { return value >= 0 && value < std::ssize(made); };
  for (NodeId id = 0; id < std::ssize(graph.nodes); ++id) {
    const Node& node = graph.nodes[id];
    expect(std::isfinite(node.cost) && node.cost >= 0, "node {} has the cost {}", id, node.cost);
    for (const ValueId input : node.inputs) {
      expect(exists(input) && made[input], "node {} reads value {}, which no earlier node makes",
             id, input);
    }
    for (const ValueId output : node.outputs) {
      expect(exists(output) && !made[output], "node {} makes value {}, which is unknown or made",
             id, output);
      made[output] = true;
    }
    for (const NodeId earlier : node.after) {
      expect(earlier >= 0 && earlier < id, "node {} must follow node {}, which is not before it",
             id, earlier);
    }
    check_overwrites(graph, id);
  }
  const auto unmade = std::ranges::find(made, false);
  expect(unmade == made.end(), "no node makes value {}", unmade - made.begin());
}

Schedule given_order(const Graph& graph) {
  Schedule schedule(graph.nodes.size());
  std::iota(schedule.begin(), schedule.end(), 0);
  return schedule;
}

Bytes lowest_peak(const Graph& graph) {
  Bytes lowest = 0;
  for (const Node& node : graph.nodes) {
    std::vector<ValueId> values = node.inputs;
    values.insert(values.end(), node.outputs.begin(), node.outputs.end());
    std::ranges::sort(values);
    values.erase(std::ranges::unique(values).begin(), values.end());
    Bytes bytes = node.temporary;
    for (const ValueId value : values) {
      bytes += graph.values[value].bytes;
    }
    for (const Overwrite& overwrite : node.overwrites) {
      bytes -= graph.values[overwrite.output].bytes;
    }
    lowest = std::max(lowest, bytes);
  }
  return lowest;
}

bool same_structure(const Graph& left, const Graph& right) {
  return std::ranges::equal(left.nodes, right.nodes, [](const Node& a, const Node& b) {
    return a.inputs == b.inputs && a.outputs == b.outputs && a.after == b.after &&
           a.has_side_effect == b.has_side_effect;
  });
}

}  // namespace refleet::detail::plan
