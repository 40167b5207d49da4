#include "compile/capture/composite_ops.h"

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <memory>
#include <string_view>
#include <utility>

#include "base/refusal.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

enum class Composite : std::uint8_t { kOther, kCrossEntropy, kOneHotOfGivenWidth };

struct InsideComposite final : at::ObserverContext {};

thread_local Composite running_composite = Composite::kOther;

// A composite op has become its parts before a DispatchMode sees it, but RecordFunction shows it.
std::unique_ptr<at::ObserverContext> enter_composite(const at::RecordFunction& record) {
  const std::string_view name = record.name();
  if (name == "aten::cross_entropy_loss") {
    running_composite = Composite::kCrossEntropy;
  } else if (name == "aten::one_hot" && record.inputs()[1].toInt() > 0) {
    running_composite = Composite::kOneHotOfGivenWidth;
  } else {
    return nullptr;
  }
  return std::make_unique<InsideComposite>();
}

void leave_composite(const at::RecordFunction& /*record*/, at::ObserverContext* context) {
  if (context != nullptr) {
    running_composite = Composite::kOther;
  }
}

}  // namespace

CompositeOpFilter::CompositeOpFilter(OpObserver& next)
    : next_(next),
      callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(&enter_composite, &leave_composite)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}))) {}

CompositeOpFilter::~CompositeOpFilter() {
  at::removeCallback(callback_);
}

void CompositeOpFilter::observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  if (stand_in_.defined() ||
      (running_composite == Composite::kCrossEntropy && name == "aten::masked_select")) {
    join_selected_weight(op, keys, stack);
  } else if (running_composite == Composite::kOneHotOfGivenWidth &&
             name == "aten::_local_scalar_dense") {
    // It reads the lowest and the highest class only to check them, as its scatter does again.
    stack.back() = 0;
  } else {
    next_.observe(op, keys, stack);
  }
}

/// With class weights and label smoothing, the loss is divided by
/// `weight.gather(0, target.masked_select(mask)).sum()`. As one op, that has a fixed shape.
void CompositeOpFilter::join_selected_weight(const c10::OperatorHandle& op,
                                             c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const std::string& name = op.schema().name();
  const torch::jit::Stack arguments = torch::jit::pop(stack, op.schema().arguments().size());
  const at::Tensor latest = std::exchange(stand_in_, {});
  if (!latest.defined()) {
    operands_ = arguments;
  } else if (name == "aten::gather" && arguments[2].toTensor().is_same(latest)) {
    operands_.insert(operands_.begin(), arguments[0]);
  } else if (name == "aten::sum" && operands_.size() == 3 &&
             arguments[0].toTensor().is_same(latest)) {
    torch::jit::Stack joined = std::exchange(operands_, {});
    next_.observe(find_operator("refleet::selected_weight").value(), keys, joined);
    stack.push_back(std::move(joined[0]));
    return;
  } else {
    throw Refusal("this torch's cross_entropy selects its targets in an unknown way",
                  "Leave out weight= or label_smoothing=");
  }
  stand_in_ = at::empty({0}, arguments[0].toTensor().options());
  stack.emplace_back(stand_in_);
}

}  // namespace refleet::detail
