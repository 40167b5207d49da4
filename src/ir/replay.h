// Records a call of the dispatcher as an Op, and runs an Op again. The executor, the eager budget,
// the profiler and constant folding all replay ops through these functions.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <span>

#include "ir/program.h"

namespace refleet::detail {

/// Whether the tensor is undefined, wraps a Python number or stands for zeros. Such a tensor is no
/// operand, and stays among the arguments as it is.
bool is_literal(const at::Tensor& tensor);
/// The first argument whose contents cannot be followed, such as an object, or null.
const c10::IValue* find_opaque_argument(std::span<const c10::IValue> arguments);
c10::Device device_of_call(std::span<const c10::IValue> arguments);

void add_operand(Op& op, const at::Tensor& tensor, int position, int element, ValueId value);
/// Call after the last add_operand(). Copies the arguments that are no operands.
void keep_literals(Op& op, std::span<const c10::IValue> arguments);

/// The op's arguments, with `tensor_for` each operand whose data the op reads.
torch::jit::Stack bind_operands(const Op& op,
                                c10::function_ref<at::Tensor(const Operand&)> tensor_for);

/// The operand as a tensor over `storage`.
at::Tensor make_operand(const Operand& operand, c10::Storage storage);

/// Runs the call as it was recorded, and leaves its results on the stack. The caller holds a
/// KernelScope.
inline void invoke(const Call& call, torch::jit::Stack& stack) {
  call.mode.call(call.handle, stack);
}

/// Runs a random op from the generator state `before`, and returns the state after it. `real` is
/// the generator that the op would use by itself, and is left as it is.
at::Generator invoke_random(const Call& call, const at::Generator& real,
                            const at::Generator& before, torch::jit::Stack& stack);

/// Gives `keep` each value that the op has made. Returns the first recorded result whose shape or
/// strides now differ, or null.
const TensorRef* check_results(const Op& op, const torch::jit::Stack& results,
                               c10::function_ref<void(ValueId, const c10::Storage&)> keep);

}  // namespace refleet::detail
