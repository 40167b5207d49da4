// The dispatch key of our tensors that have a shape but not its memory. It lies above autograd, so
// its kernel sees each op as the user's code calls it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <cstdint>

namespace refleet::detail {

/// torch reserves no key for libraries, and uses this one only in its own C++ tests.
inline constexpr c10::DispatchKey kWrapperKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

void set_wrapper_key(const at::Tensor& tensor, bool has_key);

/// The kinds of such tensors, in the order in which their kernels are asked.
enum class Wrapper : std::uint8_t { kShardedGradient, kDeferred };
/// Returns false, and leaves the stack alone, if the call is not for it. `below` has the keys for a
/// redispatch.
using WrapperKernel = bool (*)(const c10::OperatorHandle& op, c10::DispatchKeySet below,
                               torch::jit::Stack& stack);

/// Throws std::runtime_error if another library has taken the key.
void set_wrapper_kernel(Wrapper kind, WrapperKernel kernel);

}  // namespace refleet::detail
