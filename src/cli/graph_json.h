// Parses the JSON text of a graph file.
#pragma once

#include <string_view>

#include "plan/graph.h"

namespace refleet::cli {

/// The nodes in the text's order, each with its inputs once and with no outputs yet. Value i is
/// node i's. Takes linear time, and keeps nothing of the keys that it ignores. Throws
/// std::invalid_argument, naming the fault.
detail::plan::Graph parse_graph(std::string_view text);

}  // namespace refleet::cli
