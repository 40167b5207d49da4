#include "interop/dispatch/meta_call.h"

#include <algorithm>
#include <exception>

#include "interop/dispatch/dispatch_mode.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

c10::IValue on_meta_device(const c10::IValue& argument) {
  if (argument.isTensor()) {
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
        tensor._is_zerotensor()) {
      return argument;
    }
    const TensorMeta meta = TensorMeta::of(tensor);
    return make_tensor(allocate_storage(c10::kMeta, meta.extent_bytes()), meta);
  }
  if (argument.isTensorList() || argument.isOptionalTensorList()) {
    c10::impl::GenericList list(argument.toList().elementType());
    for (const c10::IValue& element : argument.toListRef()) {
      list.push_back(on_meta_device(element));
    }
    return list;
  }
  if (argument.isDevice()) {
    return c10::Device(c10::kMeta);
  }
  return argument.isGenerator() ? c10::IValue() : argument;
}

}  // namespace

std::optional<torch::jit::Stack> call_on_meta_device(const c10::OperatorHandle& op,
                                                     std::span<const c10::IValue> arguments) {
  const UnobservedScope unobserved;
  torch::jit::Stack stack(arguments.size());
  std::ranges::transform(arguments, stack.begin(), on_meta_device);
  try {
    op.callBoxed(stack);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  return stack;
}

}  // namespace refleet::detail
