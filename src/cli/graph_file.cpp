#include "cli/graph_file.h"

#include <algorithm>
#include <functional>
#include <new>
#include <queue>
#include <ranges>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/format.h"
#include "cli/graph_json.h"
#include "cli/text_io.h"

namespace refleet::cli {
namespace {

using detail::plan::Graph;
using detail::plan::Node;
using detail::plan::NodeId;

constexpr std::uint64_t kMostFileBytes = 256U << 20U;

/// Describes one cycle. `waiting` counts the inputs of each node that could not be ordered. Every
/// such node has an input like itself, so following those inputs ends on a cycle.
std::string describe_cycle(const std::vector<Node>& nodes,
                           const std::vector<std::size_t>& waiting) {
  const auto waits = [&](NodeId node) { return waiting[node] > 0; };
  const auto next = [&](NodeId node) { return *std::ranges::find_if(nodes[node].inputs, waits); };
  NodeId start = *std::ranges::find_if(std::views::iota(NodeId{0}), waits);
  for (std::vector<bool> seen(nodes.size()); !seen[start]; start = next(start)) {
    seen[start] = true;
  }
  constexpr int kMostShown = 10;
  std::string text = format("node {} reads {}", start, next(start));
  int shown = 0;
  for (NodeId node = next(start); node != start; node = next(node)) {
    if (++shown > kMostShown) {
      return format("{}, and so on back to {}", text, start);
    }
    text += format(", which reads {}", next(node));
  }
  return text;
}

/// Orders the nodes so that inputs come first, and keeps the file's order where that allows.
std::vector<NodeId> topological_order(const std::vector<Node>& nodes) {
  std::vector<std::size_t> waiting(nodes.size());
  std::vector<std::vector<NodeId>> readers(nodes.size());
  std::priority_queue<NodeId, std::vector<NodeId>, std::greater<>> ready;
  for (NodeId node = 0; node < std::ssize(nodes); ++node) {
    waiting[node] = nodes[node].inputs.size();
    for (const NodeId input : nodes[node].inputs) {
      readers[input].push_back(node);
    }
    if (waiting[node] == 0) {
      ready.push(node);
    }
  }
  std::vector<NodeId> order;
  while (!ready.empty()) {
    order.push_back(ready.top());
    ready.pop();
    for (const NodeId reader : readers[order.back()]) {
      if (--waiting[reader] == 0) {
        ready.push(reader);
      }
    }
  }
  if (order.size() < nodes.size()) {
    throw std::invalid_argument("the graph has a cycle: " + describe_cycle(nodes, waiting));
  }
  return order;
}

/// Renumbers the nodes in topological order. Node i makes value i.
GraphFile sort_nodes(Graph listed) {
  GraphFile file{.graph = {}, .index_in_file = topological_order(listed.nodes)};
  std::vector<NodeId> position(listed.nodes.size());
  for (const NodeId index : file.index_in_file) {
    position[index] = static_cast<NodeId>(file.graph.nodes.size());
    Node& node = file.graph.nodes.emplace_back(std::move(listed.nodes[index]));
    node.outputs = {position[index]};
    for (NodeId& input : node.inputs) {
      input = position[input];
    }
    file.graph.values.push_back(listed.values[index]);
  }
  detail::plan::check(file.graph);
  return file;
}

}  // namespace

GraphFile read_graph_file(const std::filesystem::path& path) try {
  const std::string text = read_file(path, kMostFileBytes);
  try {
    return sort_nodes(parse_graph(text));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(format("cannot use '{}': {}", path.string(), error.what()));
  }
} catch (const std::bad_alloc&) {
  throw std::runtime_error(format("cannot read '{}': out of memory", path.string()));
}

}  // namespace refleet::cli
