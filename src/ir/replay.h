// Between a call on the dispatcher's stack and an Op, for all that record or repeat one.
#pragma once

#include <ATen/core/stack.h>

#include <span>

#include "ir/program.h"

namespace refleet::detail {

/// Such a tensor has no memory worth following, and stays in the op as it is.
bool is_literal(const at::Tensor& tensor);
/// The first argument whose contents cannot be followed, such as an object, or null.
const c10::IValue* find_opaque_argument(std::span<const c10::IValue> arguments);
c10::Device device_of_call(std::span<const c10::IValue> arguments);

void add_operand(Op& op, const at::Tensor& tensor, int position, int element, ValueId value);
/// After the last operand: copies the other arguments.
void keep_literals(Op& op, std::span<const c10::IValue> arguments);

/// `storage` is null for an operand whose data the op ignores.
at::Tensor make_operand(const Operand& operand, c10::Storage storage);
/// Runs a random op from the state `before`, leaves `real` as it is, and returns the state after.
/// `argument` is the position of the op's Generator argument, or kNone.
at::Generator call_with_rng_state(const OpMode& mode, const c10::OperatorHandle& handle,
                                  int argument, const at::Generator& real,
                                  const at::Generator& before, torch::jit::Stack& stack);

}  // namespace refleet::detail
