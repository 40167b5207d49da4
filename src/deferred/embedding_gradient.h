// A weight that is both a model's embedding and its head gets two gradients of its own size, and
// autograd adds them into a third. With the embedding's deferred, its few rows that are not zero
// can be added to the head's in place.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <span>

#include "deferred/deferred_tensor.h"

namespace refleet::detail {

/// The number of rows of the gradient, if this call is an embedding's backward; and else 0.
std::int64_t embedding_gradient_rows(const c10::OperatorHandle& op,
                                     std::span<const c10::IValue> arguments);

/// Gives a recorded call of that kind its result.
void describe_embedding_gradient(DeferredOp& deferred);

/// Whether the call is autograd's adding of such a deferred gradient to one that nothing else
/// holds.
bool adds_embedding_gradient(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

/// Runs such a call, and returns the sum, which is in the memory of its first operand.
at::Tensor add_embedding_gradient(std::span<const c10::IValue> arguments);

}  // namespace refleet::detail
