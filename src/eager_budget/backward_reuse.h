// Lets softmax's backward write over its incoming gradient, which is a third of a loss's peak.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <optional>

namespace refleet::detail {

/// The overload to call with the first argument appended, if nothing can read that afterwards.
std::optional<c10::OperatorHandle> overload_over_gradient(const c10::OperatorHandle& op,
                                                          const torch::jit::Stack& stack);

}  // namespace refleet::detail
