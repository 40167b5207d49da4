#include "cli/graph_json.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "base/format.h"
#include "cli/text_io.h"

namespace refleet::cli {
namespace {

using detail::plan::Bytes;
using detail::plan::Graph;
using detail::plan::kMaxNodes;
using detail::plan::kMaxTotalBytes;
using detail::plan::NodeId;
using nlohmann::json;

constexpr int kDeepestNesting = 32;
constexpr double kHighestCost = 1e100;
constexpr std::size_t kLongestExcerpt = 40;
constexpr std::size_t kLongestSyntaxError = 300;

bool is_number_up_to(const json& value, double highest) {
  return value.is_number() && value.get<double>() >= 0 && value.get<double>() <= highest;
}

bool is_whole_up_to(const json& value, std::int64_t highest) {
  return is_number_up_to(value, static_cast<double>(highest)) &&
         std::floor(value.get<double>()) == value.get<double>();
}

std::invalid_argument wrong_field(std::size_t node, const char* what, const json& value,
                                  const std::string& expected) {
  const char* container = value.is_array() ? "[...]" : "{...}";
  const std::string excerpt = value.is_structured() ? container
                                                    : value.dump(-1, ' ', /*ensure_ascii=*/true,
                                                                 json::error_handler_t::ignore);
  return std::invalid_argument(format("node {} has the {} {}; expected {}", node, what,
                                      excerpt.substr(0, kLongestExcerpt), expected));
}

/// Builds the graph from the parser's events. A tree of the whole document would take many times
/// the file's size in memory.
class GraphReader final : public json::json_sax_t {
 public:
  bool null() override { return take(nullptr); }
  bool boolean(bool value) override { return take(value); }
  bool number_integer(std::int64_t value) override { return take(value); }
  bool number_unsigned(std::uint64_t value) override { return take(value); }
  bool number_float(double value, const std::string& /*text*/) override { return take(value); }
  bool string(std::string& value) override { return take(value.substr(0, kLongestExcerpt)); }
  bool binary(json::binary_t& /*value*/) override { return true; }
  bool start_object(std::size_t /*size*/) override { return open(json::value_t::object); }
  bool start_array(std::size_t /*size*/) override { return open(json::value_t::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    key_ = name;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const json::exception& error) override {
    const std::string_view message = error.what();
    throw std::invalid_argument(
        "it is not JSON: " +
        printable(message.substr(message.find("] ") + 2, kLongestSyntaxError)));
  }

  Graph finish() {
    if (graph_.nodes.empty()) {
      throw std::invalid_argument(R"(expected an object whose "nodes" list at least one node)");
    }
    const auto count = static_cast<NodeId>(graph_.nodes.size());
    for (NodeId node = 0; node < count; ++node) {
      for (const NodeId input : graph_.nodes[node].inputs) {
        if (input >= count) {
          throw wrong_field(node, "input", input, format("a node index from 0 to {}", count - 1));
        }
      }
    }
    return std::move(graph_);
  }

 private:
  /// What a container is to the graph.
  enum class Part : std::uint8_t { kFile, kDocument, kNodes, kNode, kInputs, kIgnored };

  /// The node that is being read. Containers are left empty.
  struct Fields {
    std::optional<json> cost;
    std::optional<json> size;
    std::optional<json> inputs;
  };

  bool open(json::value_t type) {
    if (std::ssize(open_) > kDeepestNesting) {
      throw std::invalid_argument(format("it nests deeper than {} levels", kDeepestNesting));
    }
    const bool is_list = type == json::value_t::array;
    Part part = Part::kIgnored;
    if (open_.back() == Part::kFile && !is_list) {
      part = Part::kDocument;
    } else if (open_.back() == Part::kDocument && key_ == "nodes" && is_list) {
      part = Part::kNodes;
    } else if (open_.back() == Part::kNodes && !is_list) {
      part = Part::kNode;
    } else if (open_.back() == Part::kNode && key_ == "inputs" && is_list) {
      part = Part::kInputs;
    }
    if (part != Part::kNode) {
      take(type);
    }
    open_.push_back(part);
    return true;
  }

  bool close() {
    if (open_.back() == Part::kNode) {
      add_node();
    }
    open_.pop_back();
    return true;
  }

  /// Of two equal keys, the later one counts.
  bool take(json value) {
    const Part part = open_.back();
    if (part == Part::kInputs) {
      add_input(value);
    } else if (part == Part::kNode && key_ == "cost") {
      fields_.cost = std::move(value);
    } else if (part == Part::kNode && key_ == "size") {
      fields_.size = std::move(value);
    } else if (part == Part::kNode && key_ == "inputs") {
      fields_.inputs = std::move(value);
      inputs_.clear();
      ++lists_read_;
    } else if (part == Part::kNodes) {
      throw missing("cost");
    } else if (part == Part::kDocument && key_ == "nodes") {
      graph_ = {};
    }
    return true;
  }

  void add_input(const json& input) {
    if (!is_whole_up_to(input, kMaxNodes - 1)) {
      throw wrong_field(graph_.nodes.size(), "input", input, "the index of a node");
    }
    const auto node = input.get<NodeId>();
    last_listed_in_.resize(std::max<std::size_t>(last_listed_in_.size(), node + 1));
    if (std::exchange(last_listed_in_[node], lists_read_) != lists_read_) {
      inputs_.push_back(node);
    }
  }

  void add_node() {
    const std::size_t index = graph_.nodes.size();
    if (index == kMaxNodes) {
      throw std::invalid_argument(format("it has more nodes than the limit of {}", kMaxNodes));
    }
    const json& cost = required(fields_.cost, "cost");
    const json& size = required(fields_.size, "size");
    const json& inputs = required(fields_.inputs, "inputs");
    if (!is_number_up_to(cost, kHighestCost)) {
      throw wrong_field(index, "cost", cost, format("a number from 0 to {}", kHighestCost));
    }
    if (!is_whole_up_to(size, kMaxTotalBytes)) {
      throw wrong_field(index, "size", size, format("a whole number from 0 to {}", kMaxTotalBytes));
    }
    if (!inputs.is_array()) {
      throw wrong_field(index, "inputs", inputs, "a list of node indices");
    }
    graph_.values.push_back({.bytes = size.get<Bytes>()});
    graph_.nodes.push_back({.cost = cost.get<double>(), .inputs = inputs_});
    fields_ = {};
  }

  [[nodiscard]] const json& required(const std::optional<json>& field, const char* name) const {
    if (!field) {
      throw missing(name);
    }
    return *field;
  }

  [[nodiscard]] std::invalid_argument missing(const char* name) const {
    return std::invalid_argument(
        format(R"(node {} has no "{}"; a node is {{"cost": C, "size": S, "inputs": [...]}})",
               graph_.nodes.size(), name));
  }

  Graph graph_;
  std::vector<Part> open_{Part::kFile};
  std::string key_;
  Fields fields_;
  std::vector<NodeId> inputs_;
  /// For each node, the number of the latest list of inputs that named it.
  std::vector<int> last_listed_in_;
  int lists_read_ = 0;
};

}  // namespace

Graph parse_graph(std::string_view text) {
  // The parser keeps the white space before an error for its message, at eight bytes a character.
  text = text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
  GraphReader reader;
  json::sax_parse(text, &reader, json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return reader.finish();
}

}  // namespace refleet::cli
