// The op through which a program runs a FusedKernel.
#include <ATen/core/stack.h>
#include <torch/library.h>

#include <vector>

#include "backend/backend.h"

namespace refleet::detail {
namespace {

/// The overload `out` takes a third argument, which receives the first result.
void fused(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  FusedKernel* kernel = fused_kernel_in(arguments[1]);
  const std::vector<at::Tensor> inputs = arguments[0].toTensorVector();
  TORCH_CHECK(kernel != nullptr && inputs.size() == kernel->expr().loads.size(),
              "the kernel does not suit these inputs");
  std::vector<at::Tensor> results;
  if (arguments.size() > 2) {
    results.push_back(arguments[2].toTensor());
  }
  for (const FusedExpr::Result& result :
       std::span(kernel->expr().results).subspan(results.size())) {
    results.push_back(
        make_tensor(allocate_storage(kernel->device(), result.meta.extent_bytes()), result.meta));
  }
  kernel->run(inputs, results);
  torch::jit::drop(*stack, arguments.size());
  stack->emplace_back(results);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(refleet, library) {
  const auto kernel = [] {
    return torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                           torch::CppFunction::makeFromBoxedFunction<&fused>());
  };
  library.def("fused(Tensor[] inputs, Capsule kernel) -> Tensor[]", kernel());
  library.def("fused.out(Tensor[] inputs, Capsule kernel, *, Tensor(a!) out) -> Tensor[]",
              kernel());
}

}  // namespace refleet::detail
