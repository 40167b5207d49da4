// Reads the JSON graph files of `refleet plan`.
#pragma once

#include <filesystem>
#include <vector>

#include "plan/graph.h"

namespace refleet::cli {

struct GraphFile {
  detail::plan::Graph graph;
  /// For each node of the graph, its index in the file. A file may list a node before its inputs.
  std::vector<detail::plan::NodeId> index_in_file;
};

/// Throws std::invalid_argument, naming the file and the fault.
GraphFile read_graph_file(const std::filesystem::path& path);

}  // namespace refleet::cli
