// The planner's input and output, as plain data. The input is a graph whose nodes (ops) read and
// make values (buffers). The output is a schedule, which may repeat nodes to save memory.
#pragma once

#include <cstdint>
#include <vector>

namespace refleet::detail::plan {

using NodeId = std::int32_t;
using ValueId = std::int32_t;
using Bytes = std::int64_t;

inline constexpr NodeId kMaxNodes = 500'000;
/// Bounds the sum of all sizes, so that no sum of live bytes overflows.
inline constexpr Bytes kMaxTotalBytes = Bytes{1} << 56;

struct Value {
  Bytes bytes = 0;
  /// Whether the value must stay live to the end of the step, as a gradient must.
  bool pinned = false;
};

/// Lets an output reuse the buffer of an input whose last use is this node.
struct Overwrite {
  /// Inputs of the output's size. Any one whose lifetime ends here will do.
  std::vector<ValueId> candidates;
  ValueId output = -1;
  /// The extra cost if all candidates live on, since an in-place op must then copy first.
  double copy_cost = 0;
};

struct Node {
  double cost = 0;
  /// Workspace, held only while the node runs.
  Bytes temporary = 0;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<Overwrite> overwrites;
  /// Nodes that must have run at least once before this one.
  std::vector<NodeId> after;
  /// A node with a side effect is never repeated.
  bool has_side_effect = false;
};

/// The nodes are listed in a topological order. Each value is the output of exactly one node.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Value> values;
};

/// Nodes in running order, with repeats. Each entry is a step. A step reads the latest computation
/// of each input, which is freed after its last use. The memory at a step is all that is live
/// there, including its outputs and workspace.
using Schedule = std::vector<NodeId>;

struct Plan {
  Schedule schedule;
  Bytes peak = 0;
  double cost = 0;
};

/// A graph's edges in both directions, for the search.
struct Topology {
  explicit Topology(const Graph& graph);

  /// Indexed by value.
  std::vector<NodeId> producer;
  std::vector<std::vector<NodeId>> consumers;
  /// Indexed by node. They cover both data edges and `after` edges.
  std::vector<std::vector<NodeId>> predecessors;
  std::vector<std::vector<NodeId>> successors;
};

/// Throws std::invalid_argument, naming the node or value, unless the graph keeps the rules above.
void check(const Graph& graph);

/// Every node once, in the graph's order.
Schedule given_order(const Graph& graph);

/// A lower bound on the peak of any plan: what the largest node needs by itself.
Bytes lowest_peak(const Graph& graph);

/// Whether the graphs differ at most in costs and sizes, so that a schedule of one suits the other.
bool same_structure(const Graph& left, const Graph& right);

}  // namespace refleet::detail::plan
