// Learns the shapes of an op's results from its Meta kernel, which needs no memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <optional>
#include <span>

namespace refleet::detail {

/// The results, or nothing if the op has no Meta kernel or that fails. The kernel may be Python's,
/// so hold no lock that a thread with the GIL may want.
std::optional<torch::jit::Stack> call_on_meta_device(const c10::OperatorHandle& op,
                                                     std::span<const c10::IValue> arguments);

}  // namespace refleet::detail
