#include "ir/replay.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "interop/tensor/generators.h"

namespace refleet::detail {

bool is_literal(const at::Tensor& tensor) {
  return !tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
         tensor._is_zerotensor();
}

const c10::IValue* find_opaque_argument(std::span<const c10::IValue> arguments) {
  const auto found = std::ranges::find_if(arguments, [](const c10::IValue& argument) {
    return argument.isObject() || argument.isPyObject() || argument.isCapsule() ||
           argument.isStorage() || argument.isGenericDict() || argument.isTuple();
  });
  return found == arguments.end() ? nullptr : &*found;
}

c10::Device device_of_call(std::span<const c10::IValue> arguments) {
  c10::Device device = c10::kCPU;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    device = tensor.defined() && device.is_cpu() ? tensor.device() : device;
  });
  for (const c10::IValue& argument : arguments) {
    device = argument.isDevice() && device.is_cpu() ? argument.toDevice() : device;
  }
  const bool needs_index = !device.is_cpu() && !device.is_meta() && !device.has_index();
  return needs_index ? c10::impl::VirtualGuardImpl(device.type()).getDevice() : device;
}

void add_operand(Op& op, const at::Tensor& tensor, int position, int element, ValueId value) {
  op.operands.push_back({.argument = position,
                         .element = element,
                         .ref = {.value = value, .meta = TensorMeta::of(tensor)},
                         .device = tensor.device(),
                         .requires_grad = tensor.requires_grad()});
}

void keep_literals(Op& op, std::span<const c10::IValue> arguments) {
  op.arguments = copy_arguments(arguments, op.operands);
  for (const Operand& operand : op.operands) {
    set_operand(op.arguments, operand, {});
  }
}

at::Tensor make_operand(const Operand& operand, c10::Storage storage) {
  if (!storage) {
    return make_dataless_tensor(operand.device, operand.ref.meta);
  }
  at::Tensor tensor = make_tensor(std::move(storage), operand.ref.meta);
  // Some kernels prepare for backward only if an argument needs a gradient.
  if (operand.requires_grad) {
    tensor.set_requires_grad(true);
  }
  return tensor;
}

at::Generator call_with_rng_state(const OpMode& mode, const c10::OperatorHandle& handle,
                                  int argument, const at::Generator& real,
                                  const at::Generator& before, torch::jit::Stack& stack) {
  // Where it can, the op draws from a copy, so that other threads cannot come between.
  if (argument != kNone) {
    at::Generator generator = before.clone();
    stack[argument] = generator;
    mode.call(handle, stack);
    return generator;
  }
  const auto restore = c10::make_scope_exit([&, was = copy_of(real)] { assign_state(real, was); });
  assign_state(real, before);
  mode.call(handle, stack);
  return copy_of(real);
}

}  // namespace refleet::detail
