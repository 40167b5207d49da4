#include "simulated/call.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "interop/dispatch/op_info.h"
#include "simulated/streams.h"

namespace refleet::simulated {
namespace {

bool only_writes_self(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> names{"aten::fill_",    "aten::zero_",
                                                "aten::uniform_", "aten::normal_",
                                                "aten::random_",  "aten::bernoulli_"};
  return names.contains(schema.name());
}

/// A kernel takes a CPU tensor's values at its launch.
at::Tensor snapshot(const at::Tensor& tensor) {
  at::Tensor copy;
  run_unobserved([&] { copy = tensor.clone(); });
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

}  // namespace

// NOLINTNEXTLINE(modernize-pass-by-value): a handle is two pointers
Call::Call(const c10::OperatorHandle& handle, torch::jit::Stack values)
    : op(handle), arguments(std::move(values)) {
  for (int position = 0; position < std::ssize(arguments); ++position) {
    const c10::Argument& declared = op.schema().arguments()[position];
    if (declared.name() == "generator") {
      generator_position = position;
    }
    for (const at::Tensor& tensor : tensors_in({arguments[position]})) {
      const bool is_written = detail::writes_argument(op, arguments, position);
      if (tensor.is_cpu()) {
        TORCH_CHECK(
            !is_written && (tensor.dim() == 0 || arguments[position].isOptionalTensorList()),
            "Expected all tensors to be on the same device, but ", op.operator_name(), " got ",
            declared.name(), " on cpu");
        continue;
      }
      auto operand = std::ranges::find_if(
          operands, [&](const Operand& other) { return other.tensor.is_same(tensor); });
      if (operand == operands.end()) {
        operand = operands.insert(operand, {.tensor = tensor});
      }
      operand->is_read |= !is_written || !(declared.is_out() || only_writes_self(op.schema()));
      operand->is_written |= is_written;
    }
  }
}

torch::jit::Stack Call::arguments_for(c10::Device device,
                                      const std::vector<at::Tensor>& substitutes,
                                      std::uint64_t seed) const {
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments) {
    stack.push_back(argument.isDevice() ? device : map_tensors(argument, [&](const auto& tensor) {
      const auto operand = std::ranges::find_if(
          operands, [&](const Operand& other) { return other.tensor.is_same(tensor); });
      return operand == operands.end() ? snapshot(tensor) : substitutes[operand - operands.begin()];
    }));
  }
  if (generator_position) {
    stack[*generator_position] =
        device.is_cpu() ? at::detail::createCPUGenerator(seed) : c10::IValue();
  }
  return stack;
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    return replace(value.toTensor());
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, replace));
  }
  return list;
}

std::vector<at::Tensor> tensors_in(const torch::jit::Stack& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

}  // namespace refleet::simulated
