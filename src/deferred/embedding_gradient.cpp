#include "deferred/embedding_gradient.h"

#include <ATen/ops/embedding_dense_backward.h>
#include <torch/csrc/autograd/function.h>

#include <string_view>
#include <utility>

#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kEmbeddingBackward = "aten::embedding_dense_backward";

/// The node's own code adds nothing, so a sum within it is the engine's, which drops the operands.
bool is_in_embedding_node() {
  const auto node = torch::autograd::get_current_node();
  return node && !c10::GradMode::is_enabled() && node->name() == "EmbeddingBackward0" &&
         node->post_hooks().empty() && node->pre_hooks().empty();
}

bool is_held_only_by_engine(const at::Tensor& gradient) {
  // The engine's buffer holds one reference, and the stacks of kWrapperKey and the mode the rest.
  constexpr std::size_t kOwnReferences = 3;
  const bool is_view = gradient.is_view();
  return gradient.use_count() <= kOwnReferences &&
         (!is_view || gradient._base().use_count() == 1) &&
         gradient.storage().use_count() == (is_view ? 2 : 1) && gradient.storage().resizable();
}

at::Tensor held_operand(const DeferredOp& deferred, std::size_t index) {
  const at::Tensor bytes = std::get<std::shared_ptr<HeldOperand>>(deferred.sources[index])->bytes();
  TORCH_CHECK(bytes.defined(), "an operand of an embedding's backward has changed");
  TensorMeta meta = deferred.op.operands[index].ref.meta;
  meta.offset = 0;
  return make_tensor(bytes.storage(), meta);
}

}  // namespace

std::int64_t embedding_gradient_rows(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments) {
  return op.schema().name() == kEmbeddingBackward && is_in_embedding_node() &&
                 arguments[0].toTensor().numel() > 0
             ? arguments[2].toInt()
             : 0;
}

void describe_embedding_gradient(DeferredOp& deferred) {
  const TensorMeta& incoming = deferred.op.operands[0].ref.meta;
  const TensorMeta meta = contiguous_meta(
      incoming.dtype, {argument_named(deferred.op, "num_weights").toInt(), incoming.sizes.back()});
  deferred.op.results.push_back({.meta = meta});
  deferred.result_bytes.push_back(meta.extent_bytes());
}

bool adds_embedding_gradient(const c10::OperatorHandle& op,
                             std::span<const c10::IValue> arguments) {
  const auto& [name, overload] = op.operator_name();
  if ((name != "aten::add" && name != "aten::add_") || overload != "Tensor" ||
      !is_in_embedding_node()) {
    return false;
  }
  const at::Tensor& sum = arguments[0].toTensor();
  const at::Tensor& addend = arguments[1].toTensor();
  const auto value = is_deferred(addend) ? deferred_value_of(addend.storage()) : std::nullopt;
  return value && value->op->op.name() == kEmbeddingBackward && arguments[2].toScalar().equal(1) &&
         TensorMeta::of(addend) == value->op->op.results[0].meta && unusual_kind(sum) == nullptr &&
         !is_deferred(sum) && sum.sizes() == addend.sizes() && sum.dtype() == addend.dtype() &&
         sum.is_non_overlapping_and_dense() &&
         (name == "aten::add_" || is_held_only_by_engine(sum));
}

at::Tensor add_embedding_gradient(std::span<const c10::IValue> arguments) {
  const at::Tensor& sum = arguments[0].toTensor();
  const std::shared_ptr<const DeferredOp> deferred =
      deferred_value_of(arguments[1].toTensor().storage()).value().op;
  const at::Tensor incoming = held_operand(*deferred, 0).reshape({-1, sum.size(1)});
  const at::Tensor tokens = held_operand(*deferred, 1).flatten().to(at::kLong);
  // Number the distinct tokens, with no shape that depends on data, so that ATen's own kernel sums
  // each token's gradients. The rows that are left over are zero, and go to row 0.
  const auto [sorted, order] = tokens.sort();
  const at::Tensor numbers = sorted.ne(sorted.roll(1)).cumsum(0);
  const at::Tensor number_of_token = order.new_empty(order.sizes()).scatter_(0, order, numbers);
  const at::Tensor rows = tokens.new_zeros(tokens.numel() + 1).scatter_(0, numbers, sorted);
  const at::Tensor compact =
      at::embedding_dense_backward(incoming, number_of_token, rows.numel(), /*padding_idx=*/-1,
                                   argument_named(deferred->op, "scale_grad_by_freq").toBool());
  compact.masked_fill_(rows.eq(argument_named(deferred->op, "padding_idx").toInt()).unsqueeze(1),
                       0);
  return make_tensor(sum.storage(), TensorMeta::of(sum)).index_add_(0, rows, compact);
}

}  // namespace refleet::detail
