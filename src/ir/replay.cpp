#include "ir/replay.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "interop/tensor/generators.h"
#include "interop/tensor/random_draws.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

void set_operand(std::vector<c10::IValue>& arguments, const Operand& operand, c10::IValue item) {
  if (operand.element == kNone) {
    arguments[operand.argument] = std::move(item);
  } else {
    arguments[operand.argument].toList().set(operand.element, std::move(item));
  }
}

/// IValues share their lists, so each list that holds an operand is copied too.
std::vector<c10::IValue> copy_arguments(std::span<const c10::IValue> arguments,
                                        std::span<const Operand> operands) {
  std::vector<c10::IValue> copy;
  copy.reserve(arguments.size() + 1);
  copy.assign(arguments.begin(), arguments.end());
  for (const Operand& operand : operands) {
    c10::IValue& argument = copy[operand.argument];
    if (operand.element != kNone && argument.isSameIdentity(arguments[operand.argument])) {
      argument = argument.toList().copy();
    }
  }
  return copy;
}

}  // namespace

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
  op.call().arguments = copy_arguments(arguments, op.operands);
  for (const Operand& operand : op.operands) {
    set_operand(op.call().arguments, operand, {});
  }
}

torch::jit::Stack bind_operands(const Op& op,
                                c10::function_ref<at::Tensor(const Operand&)> tensor_for) {
  torch::jit::Stack stack = copy_arguments(op.call().arguments, op.operands);
  for (const Operand& operand : op.operands) {
    set_operand(stack, operand,
                operand.ref.value == kNone ? make_dataless_tensor(operand.device, operand.ref.meta)
                                           : tensor_for(operand));
  }
  return stack;
}

at::Tensor make_operand(const Operand& operand, c10::Storage storage) {
  at::Tensor tensor = make_tensor(std::move(storage), operand.ref.meta);
  // Some kernels prepare for backward only if an argument needs a gradient.
  if (operand.requires_grad) {
    tensor.set_requires_grad(true);
  }
  return tensor;
}

at::Generator invoke_random(const Call& call, const at::Generator& real,
                            const at::Generator& before, torch::jit::Stack& stack) {
  // Where it can, the op draws from a copy, so that other threads cannot come between.
  if (const int argument = call.rng->argument; argument != kNone) {
    at::Generator generator = before.clone();
    stack[argument] = generator;
    invoke(call, stack);
    return generator;
  }
  // On the CPU, ATen's other ops draw through ones that take a generator.
  const bool is_atens = call.handle.schema().name().starts_with("aten::");
  if (is_atens && real.device().is_cpu()) {
    at::Generator generator = before.clone();
    const DrawScope redirected(real, generator);
    invoke(call, stack);
    return generator;
  }
  // A custom op never runs twice, and may wait for other threads.
  const auto lock = is_atens ? lock_device_draws() : std::unique_lock<std::recursive_mutex>();
  const auto restore = c10::make_scope_exit([&, was = copy_of(real)] { assign_state(real, was); });
  assign_state(real, before);
  invoke(call, stack);
  return copy_of(real);
}

const TensorRef* check_results(const Op& op, const torch::jit::Stack& results,
                               c10::function_ref<void(ValueId, const c10::Storage&)> keep) {
  const TensorRef* changed = nullptr;
  std::size_t index = 0;
  for_each_tensor(results, [&](const at::Tensor& result, int /*position*/, int /*element*/) {
    if (changed != nullptr || op.results.at(index++).value == kNone) {
      return;
    }
    const TensorRef& expected = op.results[index - 1];
    if (!result.defined() || result.storage_offset() != expected.meta.offset ||
        !same_layout(TensorMeta::of(result), expected.meta)) {
      changed = &expected;
    } else if (std::ranges::count(op.made, expected.value) > 0) {
      keep(expected.value, result.storage());
    }
  });
  return changed;
}

}  // namespace refleet::detail
