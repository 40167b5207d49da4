#include "train/gradients/gradient_hooks.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>

namespace refleet::detail {

namespace autograd = torch::autograd;

GradientHooks::HasNode GradientHooks::graph_of(const at::Tensor& loss) {
  const autograd::Edge root = autograd::impl::gradient_edge(loss);
  ska::flat_hash_set<const autograd::Node*> seen;
  std::vector<const autograd::Node*> open{root.function.get()};
  while (!open.empty()) {
    const autograd::Node* node = open.back();
    open.pop_back();
    if (node != nullptr && seen.insert(node).second) {
      for (const autograd::Edge& edge : node->next_edges()) {
        open.push_back(edge.function.get());
      }
    }
  }
  return [seen = std::move(seen)](const autograd::Node* node) { return seen.count(node) > 0; };
}

GradientHooks::GradientHooks(const Weights& weights, Accumulator& accumulator,
                             const HasNode& is_in_graph, bool saw_nested_backward)
    : accumulator_(accumulator),
      expected_(weights.all().size()),
      missing_(accumulator.bucket_count()),
      saw_nested_backward_(saw_nested_backward) {
  for (int index = 0; index < std::ssize(expected_); ++index) {
    if (NodePointer node = autograd::impl::grad_accumulator(weights.all()[index].parameter)) {
      expected_[index] = is_in_graph(node.get());
      missing_[accumulator.bucket_of(index)] += expected_[index] ? 1 : 0;
      const std::uintptr_t key =
          node->add_post_hook(std::make_unique<autograd::utils::LambdaPostHook>(
              [this, index](const autograd::variable_list& outputs,
                            const autograd::variable_list&) {
                on_gradient(index);
                return outputs;
              }));
      hooks_.emplace_back(std::move(node), key);
    }
  }
}

GradientHooks::~GradientHooks() {
  for (const auto& [node, key] : hooks_) {
    node->del_post_hook(key);
  }
}

void GradientHooks::on_gradient(int weight) {
  if (has_ended_) {
    saw_stray_gradient_ = true;
    return;
  }
  saw_nested_backward_ = saw_nested_backward_ || !expected_[weight];
  if (saw_nested_backward_) {
    return;
  }
  expected_[weight] = false;
  accumulator_.take(weight);
  --missing_[accumulator_.bucket_of(weight)];
  while (complete_buckets_ < std::ssize(missing_) && missing_[complete_buckets_] == 0) {
    accumulator_.reduce_through(complete_buckets_++);
  }
}

}  // namespace refleet::detail
