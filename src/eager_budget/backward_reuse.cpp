#include "eager_budget/backward_reuse.h"

#include <torch/csrc/autograd/function.h>

#include <span>

#include "backend/backend.h"
#include "interop/dispatch/dispatch_mode.h"
#include "interop/dispatch/op_info.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

std::optional<c10::OperatorHandle> overload_over_gradient(const c10::OperatorHandle& op,
                                                          const torch::jit::Stack& stack) {
  if (!op.schema().name().ends_with("softmax_backward_data") || c10::GradMode::is_enabled()) {
    return std::nullopt;
  }
  // These nodes make this one call. A hook that they have would be shown the gradient again.
  const auto node = torch::autograd::get_current_node();
  if (!node || (node->name() != "LogSoftmaxBackward0" && node->name() != "SoftmaxBackward0") ||
      !node->post_hooks().empty()) {
    return std::nullopt;
  }
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  const at::Tensor& gradient = arguments[0].toTensor();
  // The node's list of inputs, and the tap's own.
  const std::size_t own_references = 1 + DispatchMode::stacks_per_call();
  if (unusual_kind(gradient) != nullptr || gradient.use_count() > own_references ||
      gradient.storage().use_count() > 1 || !gradient.storage().resizable() ||
      !gradient.is_contiguous() || gradient.nbytes() != gradient.storage().nbytes() ||
      gradient.scalar_type() != arguments[3].toScalarType()) {
    return std::nullopt;
  }
  return overwriting_overload(op, arguments, gradient.sizes(), gradient.device(),
                              supports(gradient.device(), Feature::kInPlaceSoftmax));
}

}  // namespace refleet::detail
