// Autograd's nodes, which some versions of torch hold by shared_ptr and others by intrusive_ptr.
#pragma once

#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

namespace refleet::detail {

using NodePointer = decltype(torch::autograd::Edge::function);
using WeakNodePointer = decltype(torch::autograd::AutogradMeta::grad_accumulator_);

/// A hook of ours that does nothing in a capture, and that a program need not call.
class EagerOnlyHook : public torch::autograd::FunctionPreHook {};

/// The node's pre-hooks and post-hooks, but for those.
inline std::int64_t count_user_hooks(torch::autograd::Node& node) {
  return std::ssize(node.post_hooks()) + std::ranges::count_if(node.pre_hooks(), [](auto& hook) {
           return dynamic_cast<EagerOnlyHook*>(hook.get()) == nullptr;
         });
}

template <typename Node, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<NodePointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace refleet::detail
