#include "eager_budget/result_bytes.h"

#include <algorithm>
#include <exception>

#include "interop/dispatch/unseen_ops.h"
#include "interop/tensor/arguments.h"
#include "interop/tensor/storages.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

c10::IValue without_data(const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (is_literal(tensor)) {
      return argument;
    }
    const TensorMeta meta = TensorMeta::of(tensor);
    return make_tensor(allocate_storage(c10::kMeta, meta.extent_bytes()), meta);
  }
  if (argument.isTensorList() || argument.isOptionalTensorList()) {
    c10::impl::GenericList list(argument.toList().elementType());
    for (const c10::IValue& element : argument.toListRef()) {
      list.push_back(without_data(element));
    }
    return list;
  }
  if (argument.isDevice()) {
    return c10::Device(c10::kMeta);
  }
  return argument.isGenerator() ? c10::IValue() : argument;
}

}  // namespace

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
  const UnseenOps unseen;
  torch::jit::Stack stack(arguments.size());
  std::ranges::transform(arguments, stack.begin(), without_data);
  try {
    op.callBoxed(stack);
  } catch (const std::exception&) {
    // If the call itself is wrong, the real kernel says so.
    return 0;
  }
  std::int64_t bytes = 0;
  for_each_tensor(stack, [&](const at::Tensor& result, int /*position*/, int /*element*/) {
    bytes += result.has_storage() ? static_cast<std::int64_t>(result.storage().nbytes()) : 0;
  });
  return bytes;
}

}  // namespace refleet::detail
