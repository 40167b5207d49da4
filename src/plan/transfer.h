// Carries a schedule over to a similar graph, such as the same step's with one more tile.
#pragma once

#include <cstdint>
#include <span>

#include "plan/graph.h"

namespace refleet::detail::plan {

/// Names a node, so that its counterpart in another graph can be found.
using Label = std::uint64_t;

/// A valid schedule that follows `steps`, which are labels in running order, as far as the graph
/// allows. `labels` has one for each node. A node whose label is in no step runs once, just after
/// the node before it. Any steps will do.
Schedule transfer(const Graph& graph, std::span<const Label> labels, std::span<const Label> steps);

}  // namespace refleet::detail::plan
