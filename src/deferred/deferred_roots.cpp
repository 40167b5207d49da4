#include "deferred/deferred_roots.h"

#include <algorithm>

#include "deferred/deferral_rules.h"
#include "deferred/embedding_gradient.h"
#include "interop/autograd/saved_tensors.h"
#include "ir/replay.h"

namespace refleet::detail {

DeferredRoots::Root DeferredRoots::of_product(const c10::OperatorHandle& op,
                                              std::span<const c10::IValue> arguments,
                                              DeferringStep& step) const {
  // In backward such a product gives a weight's gradient, unless a checkpoint runs forward again.
  const bool is_forward = !is_backward_running() || c10::GradMode::is_enabled();
  const auto product = is_forward ? MatrixProduct::of(op, arguments) : std::nullopt;
  if (!product || given_up_.contains({product->inner, product->columns})) {
    return nullptr;
  }
  const auto [device, limit, limit_grows, meter] = step.memory();
  if (device != device_of_call(arguments) || !product->needs_tiles(limit, limit_grows)) {
    return nullptr;
  }
  const Op named{.kind = Call(op), .source = {.location = step.location()}};
  return std::make_shared<DeferredRoot>(named.label(), product->rows, product->inner,
                                        product->columns, product->bytes,
                                        limit / kLimitPerTileByte);
}

DeferredRoots::Root DeferredRoots::of_expansion(const c10::OperatorHandle& op, const OpInfo& info,
                                                std::span<const c10::IValue> arguments,
                                                DeferringStep& step) const {
  const auto found = by_elements_.empty()
                         ? by_elements_.end()
                         : by_elements_.find(elements_expanded_to(op, info, arguments));
  return found != by_elements_.end() && step.memory().device == device_of_call(arguments)
             ? found->second
             : nullptr;
}

DeferredRoots::Root DeferredRoots::of_embedding_gradient(
    const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) const {
  const auto head = std::ranges::find(by_elements_, embedding_gradient_rows(op, arguments),
                                      [](const auto& entry) { return entry.second->columns; });
  return head == by_elements_.end() ? nullptr : head->second;
}

void DeferredRoots::note_large_value(std::int64_t elements, const Root& root) {
  if (!given_up_.contains({root->inner, root->columns})) {
    by_elements_.emplace(elements, root);
  }
}

void DeferredRoots::give_up(const DeferredRoot& root) {
  given_up_.emplace(root.inner, root.columns);
  std::erase_if(by_elements_, [&](const auto& entry) { return entry.second.get() == &root; });
}

}  // namespace refleet::detail
