#include "train/gradients/plain_backward_hooks.h"

#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <ranges>
#include <utility>

#include "interop/autograd/after_backward.h"
#include "interop/autograd/saved_tensors.h"
#include "interop/dispatch/dispatch_mode.h"

namespace refleet::detail {

namespace autograd = torch::autograd;

/// The hook on a parameter's node notices the backward. torch replaces that node when the parameter
/// is cast or moved, and makes none while it is frozen, so a hook on the parameter renews the
/// other. That one cannot do the work itself, since torch.autograd.grad() calls it too.
class PlainBackwardHooks::Hook final : public EagerOnlyHook {
 public:
  /// `renewed` is null on a node.
  Hook(PlainBackwardHooks& owner, const c10::TensorImpl* renewed)
      : owner_(owner), renewed_(renewed) {}

  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    renewed_ != nullptr ? owner_.hook_node(owner_.watched_.at(renewed_)) : owner_.before_gradient();
    return gradients;
  }

  void retire() { owner_.is_retired_ = true; }

  static Hook* in(const std::unique_ptr<autograd::FunctionPreHook>& hook) {
    return dynamic_cast<Hook*>(hook.get());
  }
  static auto is_of(const PlainBackwardHooks& owner) {
    return
        [&owner](const auto& hook) { return in(hook) != nullptr && &in(hook)->owner_ == &owner; };
  }

 private:
  PlainBackwardHooks& owner_;
  const c10::TensorImpl* renewed_;
};

PlainBackwardHooks::PlainBackwardHooks(const Weights& weights, Accumulator& accumulator,
                                       std::function<void(bool)> begin, std::function<void()> end)
    : weights_(weights),
      accumulator_(accumulator),
      begin_(std::move(begin)),
      end_(std::move(end)) {}

PlainBackwardHooks::~PlainBackwardHooks() {
  end_backward();
  for (const auto& [parameter, node] : std::views::values(watched_)) {
    std::erase_if(autograd::impl::hooks(parameter), Hook::is_of(*this));
    if (node) {
      std::erase_if(node->pre_hooks(), Hook::is_of(*this));
    }
  }
}

void PlainBackwardHooks::watch(const at::Tensor& parameter) {
  const c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
  autograd::impl::materialize_autograd_meta(parameter);
  hook_node(watched_.try_emplace(key, Watched{.parameter = parameter}).first->second);
  // torch removes it when the user registers the parameter's first hook.
  if (auto& hooks = autograd::impl::hooks(parameter);
      std::ranges::none_of(hooks, Hook::is_of(*this))) {
    hooks.push_back(std::make_unique<Hook>(*this, key));
  }
}

void PlainBackwardHooks::hook_node(Watched& watched) {
  NodePointer node = autograd::impl::grad_accumulator(watched.parameter);
  if (!node || node == watched.node) {
    return;
  }
  node->add_pre_hook(std::make_unique<Hook>(*this, nullptr));
  if (const NodePointer old = std::exchange(watched.node, std::move(node))) {
    std::erase_if(old->pre_hooks(), Hook::is_of(*this));
  }
}

void PlainBackwardHooks::retire_on(const at::Tensor& parameter) {
  const auto retire = [](const auto& hooks) {
    for (const auto& hook : hooks) {
      if (Hook* own = Hook::in(hook)) {
        own->retire();
      }
    }
  };
  retire(autograd::impl::hooks(parameter));
  if (const NodePointer node = autograd::impl::try_get_grad_accumulator(parameter)) {
    retire(node->pre_hooks());
  }
}

void PlainBackwardHooks::before_gradient() {
  if (is_retired_ || accumulator_.is_open() || !backward_.expired() ||
      DispatchMode::is_capturing()) {
    return;
  }
  std::shared_ptr<void> claim = claim_network();
  begin_(claim != nullptr);
  if (claim) {
    const auto* nodes = autograd::get_current_graph_task_nodes_in_graph();
    hooks_.emplace(
        weights_, accumulator_, [&](autograd::Node* node) { return nodes->contains(node); },
        saw_nested_backward_);
  }
  const auto running = std::make_shared<bool>(true);
  backward_ = running;
  // A copy of `end`, which may destroy this object.
  run_after_backward([end = end_, running, claim]() mutable {
    claim.reset();
    if (*running) {
      end();
    }
  });
}

std::shared_ptr<void> PlainBackwardHooks::claim_network() {
  static std::atomic<bool> is_claimed = false;
  if (is_claimed.exchange(true)) {
    return nullptr;
  }
  return {&is_claimed, [](std::atomic<bool>* flag) { *flag = false; }};
}

bool PlainBackwardHooks::end_backward() {
  saw_nested_backward_ = saw_nested_backward_ || (hooks_ && hooks_->saw_nested_backward());
  hooks_.reset();
  const std::shared_ptr<bool> running = std::exchange(backward_, {}).lock();
  // A backward's callback may outlive its failure, in a graph or on a device's thread.
  return running && std::exchange(*running, false) && is_backward_running();
}

}  // namespace refleet::detail
