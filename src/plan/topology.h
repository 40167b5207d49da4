// A graph's edges in both directions, for the search.
#pragma once

#include <vector>

#include "plan/graph.h"

namespace refleet::detail::plan {

struct Topology {
  explicit Topology(const Graph& graph);

  /// By value.
  std::vector<NodeId> producer;
  std::vector<std::vector<NodeId>> consumers;
  /// By node, over data and ordering edges alike.
  std::vector<std::vector<NodeId>> predecessors;
  std::vector<std::vector<NodeId>> successors;
};

}  // namespace refleet::detail::plan
