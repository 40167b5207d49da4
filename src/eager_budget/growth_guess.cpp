#include "eager_budget/growth_guess.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "interop/tensor/arguments.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

constexpr double kFirstRatio = 2;
constexpr std::size_t kMostCalls = 1 << 16;
constexpr double kSecondsPerByte = 1e-12;
constexpr double kDearOpFactor = 8;

}  // namespace

GrowthGuess::Call::Call(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments)
    : op(op), likeness(std::hash<c10::OperatorHandle>()(op)) {
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (tensor.defined() && unusual_kind(tensor) == nullptr) {
      operand_bytes += static_cast<std::int64_t>(tensor.nbytes());
      likeness = c10::get_hash(likeness, tensor.sizes(), tensor.element_size());
    }
  });
  for (const c10::IValue& argument : arguments) {
    likeness = argument.isIntList() ? c10::get_hash(likeness, argument.toIntVector()) : likeness;
    likeness = argument.isInt() ? c10::get_hash(likeness, argument.toInt()) : likeness;
  }
}

double GrowthGuess::Call::cost(std::int64_t growth) const {
  return kSecondsPerByte * static_cast<double>(operand_bytes + growth) *
         (op.hasTag(at::Tag::pointwise) ? 1 : kDearOpFactor);
}

std::int64_t GrowthGuess::guess(const Call& call) const {
  if (const auto known = by_call_.find(call.likeness); known != by_call_.end()) {
    return known->second;
  }
  const auto ratio = ratios_.find(call.op);
  return static_cast<std::int64_t>((ratio == ratios_.end() ? kFirstRatio : ratio->second) *
                                   static_cast<double>(call.operand_bytes));
}

void GrowthGuess::note(const Call& call, std::int64_t growth) {
  if (by_call_.size() == kMostCalls) {
    by_call_.clear();
  }
  by_call_[call.likeness] = growth;
  if (call.operand_bytes > 0) {
    double& ratio = ratios_[call.op];
    ratio = std::max(ratio, static_cast<double>(growth) / static_cast<double>(call.operand_bytes));
  }
}

}  // namespace refleet::detail
