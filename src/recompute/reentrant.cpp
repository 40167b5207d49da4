// Reentrant recomputation: one autograd node that replays a whole region and runs its backward.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <utility>

#include "base/format.h"
#include "interop/autograd/nodes.h"
#include "recompute/region.h"

namespace refleet::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::Edge;
using autograd::Node;
using autograd::variable_list;

constexpr int kNoGradient = -1;

/// The autograd nodes that this thread has made since this object was constructed.
class RegionNodes {
 public:
  [[nodiscard]] bool contains(const Node* node) const {
    return node != nullptr && node->thread_id() == thread_ && node->sequence_nr() >= first_ &&
           !is_accumulator(node) && !is_weight_cast(*node);
  }

  /// Those that the roots lead to, in the order in which backward would run them.
  [[nodiscard]] std::vector<Node*> behind(const autograd::edge_list& roots) const {
    std::vector<Node*> nodes;
    ska::flat_hash_set<Node*> seen;
    const auto reach = [&](const autograd::edge_list& edges) {
      for (const Edge& edge : edges) {
        if (contains(edge.function.get()) && seen.insert(edge.function.get()).second) {
          nodes.push_back(edge.function.get());
        }
      }
    };
    reach(roots);
    // NOLINTNEXTLINE(modernize-loop-convert): it grows on the way
    for (std::size_t index = 0; index < nodes.size(); ++index) {
      reach(nodes[index]->next_edges());
    }
    std::ranges::sort(nodes, std::greater(), &Node::sequence_nr);
    return nodes;
  }

  /// The edges that leave the nodes, in their order.
  [[nodiscard]] std::vector<Edge*> exits(const std::vector<Node*>& nodes) const {
    std::vector<Edge*> found;
    for (Node* node : nodes) {
      for (Edge& edge : node->next_edges()) {
        if (edge.is_valid() && !contains(edge.function.get())) {
          found.push_back(&edge);
        }
      }
    }
    return found;
  }

  /// Whether the edges reach a weight both directly and through autocast's cast of it.
  static bool reach_a_weight_and_its_cast(const std::vector<Edge*>& edges) {
    ska::flat_hash_set<const Node*> targets;
    for (const Edge* edge : edges) {
      targets.insert(edge->function.get());
    }
    return std::ranges::any_of(edges, [&](const Edge* edge) {
      return is_weight_cast(*edge->function) &&
             targets.count(edge->function->next_edge(0).function.get()) > 0;
    });
  }

 private:
  static bool is_accumulator(const Node* node) {
    return node != nullptr && node->sequence_nr() == UINT64_MAX;
  }

  /// Autocast shares these between regions through its cache, so they count as outside in every
  /// run.
  static bool is_weight_cast(const Node& node) {
    return node.num_outputs() == 1 && is_accumulator(node.next_edge(0).function.get()) &&
           node.name() == "ToCopyBackward0";
  }

  std::uint64_t thread_ = at::RecordFunction::currentThreadId();
  std::uint64_t first_ = at::sequence_number::peek();
};

/// Catches the gradients that leave a replay's graph, before any hook outside sees them.
class GradientCatcher final : public Node {
 public:
  void divert(Edge& edge) {
    // The engine sums and casts each gradient to what its target expects.
    const autograd::InputMetadata& target = edge.function->input_metadata(edge.input_nr);
    const std::uint32_t input = add_input_metadata(target.options(), target.shape_as_dim_vector(),
                                                   target.is_tensor_subclass(),
                                                   target.is_nested_tensor(), target.grad_dtype());
    edge = Edge(getptr(), input);
  }

  variable_list caught;

 private:
  variable_list apply(variable_list&& gradients) override {
    caught = std::move(gradients);
    return {};
  }
};

class RecomputeBackward final : public Node {
 public:
  /// `input_of_output` gives, for each of the region's results, this node's input, or kNoGradient.
  RecomputeBackward(std::shared_ptr<Region> region, std::vector<int> input_of_output)
      : region_(std::move(region)), input_of_output_(std::move(input_of_output)) {}

  [[nodiscard]] std::string name() const override { return "RecomputeBackward"; }
  void release_variables() override { region_.reset(); }

 private:
  variable_list apply(variable_list&& gradients) override {
    TORCH_CHECK(region_, autograd::ERR_BACKWARD_TWICE);
    TORCH_CHECK(!c10::GradMode::is_enabled(), "the reentrant recomputed region '", region_->name(),
                "' cannot take part in double backward (create_graph); use use_reentrant=False");
    const RegionNodes region_nodes;
    const autograd::edge_list outputs = replay(region_nodes);
    const std::vector<Edge*> exits = region_nodes.exits(region_nodes.behind(outputs));
    if (exits.size() != num_outputs()) {
      throw region_->mismatch(format("it used tensors that need gradients {} times, and now {}",
                                     num_outputs(), exits.size()));
    }
    const auto catcher = make_node<GradientCatcher>();
    for (std::size_t index = 0; index < exits.size(); ++index) {
      catcher->divert(*exits[index]);
      if (!task_should_compute_output(index)) {
        *exits[index] = Edge();
      }
    }
    autograd::edge_list roots;
    variable_list root_gradients;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (gradients[index].defined()) {
        roots.push_back(outputs[index]);
        root_gradients.push_back(std::move(gradients[index]));
      }
    }
    if (!roots.empty()) {
      autograd::Engine::get_default_engine().execute(roots, root_gradients, /*keep_graph=*/false,
                                                     /*create_graph=*/false,
                                                     /*accumulate_grad=*/true);
    }
    catcher->caught.resize(exits.size());
    return std::move(catcher->caught);
  }

  /// Returns the new graph's edge for each of this node's inputs, and lets the results go.
  autograd::edge_list replay(const RegionNodes& region_nodes) {
    const variable_list results = region_->replay_whole();
    if (results.size() != input_of_output_.size()) {
      throw region_->mismatch(format("it returned {} tensors and now returns {}",
                                     input_of_output_.size(), results.size()));
    }
    autograd::edge_list edges(num_inputs());
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (input_of_output_[index] == kNoGradient) {
        continue;
      }
      if (!region_nodes.contains(results[index].grad_fn().get())) {
        throw region_->mismatch(format("result {} no longer needs a gradient", index));
      }
      edges[input_of_output_[index]] = autograd::impl::gradient_edge(results[index]);
    }
    return edges;
  }

  std::shared_ptr<Region> region_;
  std::vector<int> input_of_output_;
};

bool shares_memory(const at::Tensor& tensor, const variable_list& others) {
  return std::ranges::any_of(others, [&](const at::Tensor& other) {
    return !other.is_same(tensor) && other.has_storage() &&
           same_storage(other.storage(), tensor.storage());
  });
}

}  // namespace

std::vector<at::Tensor> run_reentrant(const std::shared_ptr<Region>& region,
                                      const std::vector<at::Tensor>& inputs,
                                      const InputKeeper& keeper) {
  const RegionNodes region_nodes;
  variable_list outputs = region->run(inputs, keeper);
  variable_list computed;
  autograd::edge_list edges;
  std::vector<int> input_of_output(outputs.size(), kNoGradient);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const at::Tensor& output = outputs[index];
    if (!region_nodes.contains(output.grad_fn().get())) {
      continue;
    }
    // One node cannot stand for aliases that autograd must keep in step. Such a region keeps its
    // graph, which still saves no tensors.
    if (region->writes_an_input() || unusual_kind(output) != nullptr ||
        shares_memory(output, inputs) || shares_memory(output, outputs)) {
      return outputs;
    }
    const auto same =
        std::ranges::find_if(computed, [&](const auto& t) { return t.is_same(output); });
    input_of_output[index] = static_cast<int>(same - computed.begin());
    if (same == computed.end()) {
      computed.push_back(output);
      edges.push_back(autograd::impl::gradient_edge(output));
    }
  }
  // A hook on a tensor may count on the order of backward. FSDP's gather a block's weights, and
  // reduce their gradients before one node would have passed those on.
  const std::vector<Node*> nodes = region_nodes.behind(edges);
  if (nodes.empty() ||
      std::ranges::any_of(nodes, [](Node* inner) { return !inner->tensor_pre_hooks().empty(); })) {
    return outputs;
  }

  // A cast outside the node would add to its weight's gradient last, and not in its usual turn.
  const std::vector<Edge*> exits = region_nodes.exits(nodes);
  if (RegionNodes::reach_a_weight_and_its_cast(exits)) {
    return outputs;
  }

  const auto node = make_node<RecomputeBackward>(region, input_of_output);
  for (const Edge* exit : exits) {
    node->add_next_edge(*exit);
  }
  for (at::Tensor& output : computed) {
    output = autograd::make_variable(output.variable_data(),
                                     Edge(node, node->add_input_metadata(output)));
  }
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    if (input_of_output[index] != kNoGradient) {
      outputs[index] = computed[input_of_output[index]];
    }
  }
  return outputs;
}

}  // namespace refleet::detail
