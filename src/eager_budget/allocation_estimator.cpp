#include "eager_budget/allocation_estimator.h"

#include <c10/util/hash.h>

#include <algorithm>

#include "interop/dispatch/meta_call.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/storages.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

constexpr double kUnknownOpRatio = 2;
constexpr std::size_t kMostRememberedCalls = 1 << 16;
constexpr double kSecondsPerByte = 1e-12;
constexpr double kNonPointwiseFactor = 8;

}  // namespace

AllocationEstimator::Call::Call(const c10::OperatorHandle& op,
                                std::span<const c10::IValue> arguments)
    : op(op), signature(std::hash<c10::OperatorHandle>()(op)) {
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (tensor.defined() && unusual_kind(tensor) == nullptr) {
      operand_bytes += static_cast<std::int64_t>(tensor.nbytes());
      signature = c10::get_hash(signature, tensor.sizes(), tensor.element_size());
    }
  });
  for (const c10::IValue& argument : arguments) {
    signature = argument.isIntList() ? c10::get_hash(signature, argument.toIntVector()) : signature;
    signature = argument.isInt() ? c10::get_hash(signature, argument.toInt()) : signature;
  }
}

double AllocationEstimator::Call::cost(std::int64_t growth) const {
  return kSecondsPerByte * static_cast<double>(operand_bytes + growth) *
         (op.hasTag(at::Tag::pointwise) ? 1 : kNonPointwiseFactor);
}

std::int64_t AllocationEstimator::estimate(const Call& call) const {
  if (const auto known = by_call_.find(call.signature); known != by_call_.end()) {
    return known->second;
  }
  const auto ratio = ratios_.find(call.op);
  return static_cast<std::int64_t>((ratio == ratios_.end() ? kUnknownOpRatio : ratio->second) *
                                   static_cast<double>(call.operand_bytes));
}

void AllocationEstimator::note(const Call& call, std::int64_t growth) {
  if (by_call_.size() == kMostRememberedCalls) {
    by_call_.clear();
  }
  by_call_[call.signature] = growth;
  if (call.operand_bytes > 0) {
    double& ratio = ratios_[call.op];
    ratio = std::max(ratio, static_cast<double>(growth) / static_cast<double>(call.operand_bytes));
  }
}

std::int64_t result_bytes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const c10::FunctionSchema& schema = op.schema();
  bool is_plain = schema.name().starts_with("aten::") && !schema.is_mutable() &&
                  !op.hasTag(at::Tag::data_dependent_output) &&
                  find_opaque_argument(arguments) == nullptr && !device_of_call(arguments).is_cpu();
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    is_plain = is_plain && (is_literal(tensor) || unusual_kind(tensor) == nullptr);
  });
  if (!is_plain) {
    return 0;
  }
  // If the call itself is wrong, the real kernel says so.
  const torch::jit::Stack stack = call_on_meta_device(op, arguments).value_or(torch::jit::Stack());
  std::int64_t bytes = 0;
  for_each_tensor(stack, [&](const at::Tensor& result, int /*position*/, int /*element*/) {
    bytes += result.has_storage() ? static_cast<std::int64_t>(result.storage().nbytes()) : 0;
  });
  return bytes;
}

}  // namespace refleet::detail
