#include "compile/capture/leaves.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <memory>
#include <utility>
#include <vector>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {
namespace {

namespace autograd = torch::autograd;

class InterceptingHook final : public autograd::FunctionPreHook {
 public:
  InterceptingHook(at::Tensor leaf, const Leaves::OnGradient& on_gradient)
      : leaf_(std::move(leaf)), on_gradient_(on_gradient) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    if (gradients[0].defined()) {
      const PausedDispatchMode paused;
      on_gradient_(leaf_, gradients[0]);
    }
    return {at::Tensor()};
  }

 private:
  at::Tensor leaf_;
  const Leaves::OnGradient& on_gradient_;
};

}  // namespace

Leaves::Leaves(const StepFunction& function, OnGradient on_gradient)
    : function_(function),
      on_gradient_(std::move(on_gradient)),
      first_sequence_number_(at::sequence_number::peek()) {}

Leaves::~Leaves() {
  for (const auto& [leaf, installed] : hooks_) {
    std::erase_if(installed.accumulator->pre_hooks(),
                  [&](const auto& hook) { return hook.get() == installed.hook; });
  }
}

void Leaves::add_outside(const at::Tensor& tensor) {
  if (autograd::impl::grad_fn_unsafe(tensor) != nullptr) {
    with_history_.emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr());
  } else if (is_trainable_leaf(tensor)) {
    intercept(tensor);
  }
}

void Leaves::add_inside(const at::Tensor& tensor) {
  inside_.emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr());
}

void Leaves::add_operand(const at::Tensor& tensor) {
  const autograd::Node* history = autograd::impl::grad_fn_unsafe(tensor);
  if (history != nullptr && (history->sequence_nr() < first_sequence_number_ ||
                             with_history_.contains(tensor.unsafeGetTensorImpl()))) {
    throw Refusal(format("it uses a tensor ({}) that has an autograd history from outside "
                         "the step, ending in {}",
                         TensorMeta::of(tensor).type_name(), history->name()),
                  "Compute that tensor inside the step, or detach it");
  }
  if (is_trainable_leaf(tensor)) {
    intercept(tensor);
  }
}

void Leaves::add_leaves_of(const at::Tensor& loss,
                           const std::function<bool(const at::Tensor&)>& outlives_step) {
  const autograd::Edge root = autograd::impl::gradient_edge(loss);
  std::vector<autograd::Node*> open{root.function.get()};
  std::unordered_set<autograd::Node*> seen;
  while (!open.empty()) {
    autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || !seen.insert(node).second) {
      continue;
    }
    const auto* accumulator = dynamic_cast<autograd::AccumulateGrad*>(node);
    if (accumulator != nullptr && outlives_step(accumulator->variable)) {
      intercept(accumulator->variable);
    }
    for (const autograd::Edge& edge : node->next_edges()) {
      open.push_back(edge.function.get());
    }
  }
}

void Leaves::intercept(const at::Tensor& tensor) {
  NodePointer accumulator = autograd::impl::grad_accumulator(tensor);
  if (!accumulator) {
    return;
  }
  // An unpacked saved tensor is another object, with the accumulator of the real leaf.
  const at::Tensor leaf = dynamic_cast<autograd::AccumulateGrad&>(*accumulator).variable;
  const c10::TensorImpl* key = leaf.unsafeGetTensorImpl();
  if (inside_.contains(key) || hooks_.contains(key)) {
    return;
  }
  if (count_user_hooks(*accumulator) > 0 || function_.has_post_accumulate_hooks(leaf)) {
    throw Refusal(
        format("a parameter ({}) has a hook on the accumulation of its gradient, as DDP, FSDP "
               "and register_post_accumulate_grad_hook add, and a program would not call it",
               TensorMeta::of(leaf).type_name()),
        "Remove the hook and do its work after the step");
  }
  auto hook = std::make_unique<InterceptingHook>(leaf, on_gradient_);
  hooks_.emplace(key, InstalledHook{.accumulator = accumulator, .hook = hook.get()});
  accumulator->add_pre_hook(std::move(hook));
}

}  // namespace refleet::detail
