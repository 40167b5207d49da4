#include "cli/graph_file.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <nlohmann/json.hpp>
#include <queue>
#include <ranges>
#include <stdexcept>
#include <string>

#include "base/format.h"
#include "cli/text_io.h"

namespace refleet::cli {
namespace {

using detail::plan::Bytes;
using detail::plan::Graph;
using detail::plan::kMaxNodes;
using detail::plan::kMaxTotalBytes;
using detail::plan::Node;
using detail::plan::NodeId;
using nlohmann::json;

constexpr std::uint64_t kMostFileBytes = 256U << 20U;
constexpr int kDeepestNesting = 32;
constexpr double kHighestCost = 1e100;

json parse(const std::string& text) {
  const auto limit_depth = [](int depth, json::parse_event_t /*event*/, json& /*parsed*/) {
    if (depth > kDeepestNesting) {
      throw std::invalid_argument(format("it nests deeper than {} levels", kDeepestNesting));
    }
    return true;
  };
  try {
    return json::parse(text, limit_depth, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const json::exception& error) {
    const std::string message = error.what();
    throw std::invalid_argument("it is not JSON: " +
                                printable(message.substr(message.find("] ") + 2)));
  }
}

std::string excerpt(const json& value) {
  constexpr std::size_t kLength = 40;
  return value.dump(-1, ' ', /*ensure_ascii=*/true).substr(0, kLength);
}

const json& field(const json& node, const char* name, std::size_t index) {
  if (!node.is_object() || !node.contains(name)) {
    throw std::invalid_argument(
        format(R"(node {} has no "{}"; a node is {{"cost": C, "size": S, "inputs": [...]}})", index,
               name));
  }
  return node[name];
}

bool is_number_up_to(const json& value, double highest) {
  return value.is_number() && value.get<double>() >= 0 && value.get<double>() <= highest;
}

bool is_whole_up_to(const json& value, std::int64_t highest) {
  return is_number_up_to(value, static_cast<double>(highest)) &&
         std::floor(value.get<double>()) == value.get<double>();
}

/// Appends the node at `index` and its one output to `graph`.
void read_node(const json& nodes, std::size_t index, Graph& graph) {
  const auto refusal = [&](const char* what, const json& value, const std::string& expected) {
    return std::invalid_argument(
        format("node {} has the {} {}; expected {}", index, what, excerpt(value), expected));
  };
  const json& cost = field(nodes[index], "cost", index);
  const json& size = field(nodes[index], "size", index);
  const json& inputs = field(nodes[index], "inputs", index);
  if (!is_number_up_to(cost, kHighestCost)) {
    throw refusal("cost", cost, format("a number from 0 to {}", kHighestCost));
  }
  if (!is_whole_up_to(size, kMaxTotalBytes)) {
    throw refusal("size", size, format("a whole number from 0 to {}", kMaxTotalBytes));
  }
  if (!inputs.is_array()) {
    throw refusal("inputs", inputs, "a list of node indices");
  }
  graph.values.push_back({.bytes = size.get<Bytes>()});
  graph.nodes.push_back({.cost = cost.get<double>()});
  const auto last = static_cast<std::int64_t>(nodes.size()) - 1;
  for (const json& input : inputs) {
    if (!is_whole_up_to(input, last)) {
      throw refusal("input", input, format("a node index from 0 to {}", last));
    }
    graph.nodes.back().inputs.push_back(input.get<NodeId>());
  }
}

Graph read_nodes(const json& document) {
  if (!document.is_object() || !document.contains("nodes") || !document["nodes"].is_array() ||
      document["nodes"].empty()) {
    throw std::invalid_argument(R"(expected an object whose "nodes" list at least one node)");
  }
  const json& listed = document["nodes"];
  if (std::ssize(listed) > kMaxNodes) {
    throw std::invalid_argument(
        format("it has {} nodes; the limit is {}", listed.size(), kMaxNodes));
  }
  Graph graph;
  for (std::size_t index = 0; index < listed.size(); ++index) {
    read_node(listed, index, graph);
  }
  return graph;
}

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
GraphFile sort_nodes(const Graph& listed) {
  GraphFile file{.graph = {}, .index_in_file = topological_order(listed.nodes)};
  std::vector<NodeId> position(listed.nodes.size());
  for (const NodeId index : file.index_in_file) {
    position[index] = static_cast<NodeId>(file.graph.nodes.size());
    Node& node = file.graph.nodes.emplace_back(listed.nodes[index]);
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

GraphFile read_graph_file(const std::filesystem::path& path) {
  const std::string text = read_file(path, kMostFileBytes);
  try {
    return sort_nodes(read_nodes(parse(text)));
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(format("cannot use '{}': {}", path.string(), error.what()));
  }
}

}  // namespace refleet::cli
