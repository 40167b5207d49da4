#include "train/gradients/gradient_hooks.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/variable.h>

#include <memory>

namespace refleet::detail {
namespace {

namespace autograd = torch::autograd;

ska::flat_hash_set<const autograd::Node*> nodes_behind(const at::Tensor& loss) {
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
  return seen;
}

}  // namespace

class GradientHooks::Hook final : public autograd::FunctionPostHook {
 public:
  Hook(GradientHooks& owner, int weight) : owner_(owner), weight_(weight) {}

  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    owner_.on_gradient(weight_);
    return outputs;
  }

 private:
  GradientHooks& owner_;
  int weight_;
};

GradientHooks::GradientHooks(const Weights& weights, GradientAccumulator& accumulator,
                             const at::Tensor& loss, bool met_nesting)
    : accumulator_(accumulator),
      expected_(weights.all().size()),
      missing_(accumulator.buckets().all().size()),
      met_nesting_(met_nesting) {
  const auto reachable = nodes_behind(loss);
  for (int index = 0; index < std::ssize(expected_); ++index) {
    if (NodePointer node = autograd::impl::grad_accumulator(weights.all()[index].parameter)) {
      expected_[index] = reachable.count(node.get()) > 0;
      missing_[accumulator.buckets().bucket_of(index)] += expected_[index] ? 1 : 0;
      const std::uintptr_t key = node->add_post_hook(std::make_unique<Hook>(*this, index));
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
    met_stray_gradient_ = true;
    return;
  }
  met_nesting_ = met_nesting_ || !expected_[weight];
  if (met_nesting_) {
    return;
  }
  expected_[weight] = false;
  accumulator_.take(weight);
  --missing_[accumulator_.buckets().bucket_of(weight)];
  while (complete_buckets_ < std::ssize(missing_) && missing_[complete_buckets_] == 0) {
    accumulator_.reduce_through(complete_buckets_++);
  }
}

}  // namespace refleet::detail
