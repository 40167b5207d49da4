#include "interop/dispatch/wrapper_key.h"

#include <array>
#include <atomic>
#include <memory>
#include <stdexcept>

namespace refleet::detail {
namespace {

std::array<std::atomic<WrapperKernel>, 2> wrapper_kernels;

/// Names a protected member, since torch has no setter for a tensor's dispatch keys.
struct TensorImplKeys : c10::TensorImpl {
  static c10::DispatchKeySet& of(const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->*(&TensorImplKeys::key_set_);
  }
};

void wrapper_fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kWrapperKey);
  for (const WrapperKernel kernel : wrapper_kernels) {
    if (kernel != nullptr && kernel(op, below, *stack)) {
      return;
    }
  }
  op.redispatchBoxed(below, stack);
}

}  // namespace

void set_wrapper_key(const at::Tensor& tensor, bool has_key) {
  c10::DispatchKeySet& keys = TensorImplKeys::of(tensor);
  keys = has_key ? keys.add(kWrapperKey) : keys.remove(kWrapperKey);
}

void set_wrapper_kernel(Wrapper kind, WrapperKernel kernel) {
  // Never released, since the tensors may outlive whatever has made them.
  [[maybe_unused]] static const auto* const fallback = [] {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kWrapperKey)) {
      throw std::runtime_error(
          "a memory budget with exact=False, and sharding's stage 2, need the dispatch key "
          "TESTING_ONLY_GenericWrapper, which another library has taken. Use exact=True and stage "
          "1, or do not load that library.");
    }
    return std::make_unique<c10::RegistrationHandleRAII>(
               dispatcher.registerFallback(
                   kWrapperKey, c10::KernelFunction::makeFromBoxedFunction<&wrapper_fallback>(),
                   "refleet"))
        .release();
  }();
  wrapper_kernels.at(static_cast<std::size_t>(kind)) = kernel;
}

}  // namespace refleet::detail
