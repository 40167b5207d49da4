#include "plan/topology.h"

#include <algorithm>

namespace refleet::detail::plan {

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

}  // namespace refleet::detail::plan
