// The planner's problem and its answer, as plain data.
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
  /// The value's last computation lives to the end of the step.
  bool pinned = false;
};

/// An output that takes over the buffer of an input which dies at the node.
struct Overwrite {
  /// Inputs of the output's size. One of them dying is enough.
  std::vector<ValueId> candidates;
  ValueId output = -1;
  /// What the node costs extra when none dies: an in-place op must then copy first.
  double copy_cost = 0;
};

struct Node {
  double cost = 0;
  /// Held only while the node runs.
  Bytes temporary = 0;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::vector<Overwrite> overwrites;
  /// Nodes that must have run at least once before this one.
  std::vector<NodeId> after;
  /// The node has an effect beyond its outputs, and is never repeated.
  bool has_side_effect = false;
};

/// Nodes stand in a valid order. Each value is the output of exactly one node.
struct Graph {
  std::vector<Node> nodes;
  std::vector<Value> values;
};

/// Nodes in running order, with repeats. A use reads its input's latest computation, which is freed
/// after its last use. Memory at a step is all that is live there, outputs and temporaries
/// included.
using Schedule = std::vector<NodeId>;

struct Plan {
  Schedule schedule;
  Bytes peak = 0;
  double cost = 0;
};

/// Throws std::invalid_argument, naming the node or value, unless the graph keeps the rules above.
void check(const Graph& graph);

/// Every node once, in the graph's order.
Schedule given_order(const Graph& graph);

/// No plan has a lower peak: what the largest node needs for itself.
Bytes lowest_peak(const Graph& graph);

/// Whether the graphs differ at most in costs and sizes, so that a schedule of one suits the other.
bool same_structure(const Graph& left, const Graph& right);

}  // namespace refleet::detail::plan
