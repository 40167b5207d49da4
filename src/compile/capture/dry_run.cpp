#include "compile/capture/dry_run.h"

#include <algorithm>

#include "ir/comparison.h"

namespace refleet::detail {
namespace {

/// Each result is a new floating-point tensor, or undefined. Integers might be used as indices.
bool only_makes_numbers(const Op& op) {
  std::size_t made = 0;
  for (const TensorRef& result : op.results) {
    if (result.value != kNone) {
      if (made == op.made.size() || result.value != op.made[made] ||
          !c10::isFloatingType(result.meta.dtype)) {
        return false;
      }
      ++made;
    }
  }
  const auto& returns = op.call().handle.schema().returns();
  return op.writes.empty() && !op.guard && !op.rng() && !op.made.empty() &&
         std::ranges::all_of(returns, [](const c10::Argument& result) {
           return result.type()->kind() == c10::TypeKind::TensorType;
         });
}

}  // namespace

const Op* DryRun::counterpart(const Op& op) const {
  const bool matches =
      is_on_track() && next_ < earlier_->ops.size() && same_call(earlier_->ops[next_], op);
  return matches ? &earlier_->ops[next_] : nullptr;
}

bool DryRun::skip(Op& op, torch::jit::Stack& stack) const {
  const Op* known = counterpart(op);
  if (known == nullptr || !only_makes_numbers(*known)) {
    return false;
  }
  torch::jit::drop(stack, op.call().arguments.size());
  op.cost.seconds = known->cost.seconds;
  op.cost.temporary_bytes = known->cost.temporary_bytes;
  for (const TensorRef& result : known->results) {
    if (result.value == kNone) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const Value& value = earlier_->values[result.value];
    stack.emplace_back(make_tensor(allocate_storage(value.device, value.bytes), result.meta));
    op.cost.temporary_bytes += value.device == earlier_->device ? value.bytes : 0;
  }
  return true;
}

void DryRun::follow(const Op& op) {
  const Op* known = counterpart(op);
  if (known == nullptr || known->guard != op.guard) {
    earlier_ = nullptr;
  }
  ++next_;
}

}  // namespace refleet::detail
