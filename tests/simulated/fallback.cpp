// Gives the device a kernel for each ATen op that the CPU has one for, as CUDA has.
#include <cstring>
#include <utility>

#include "simulated/allocator.h"
#include "simulated/call.h"
#include "simulated/flops.h"
#include "simulated/generator.h"
#include "simulated/kernels.h"
#include "simulated/launch.h"
#include "simulated/layouts.h"
#include "simulated/streams.h"
#include "simulated/traffic.h"

namespace refleet::simulated {
namespace {

using detail::TensorMeta;

void resize_to(const at::Tensor& out, TensorMeta meta) {
  if (out.sizes() == c10::IntArrayRef(meta.sizes)) {
    return;
  }
  meta.offset = out.storage_offset();
  if (std::cmp_greater(meta.extent_bytes(), out.storage().nbytes())) {
    resize_storage(out.storage(), meta.extent_bytes());
  }
  out.unsafeGetTensorImpl()->set_sizes_and_strides(meta.sizes, meta.strides);
}

/// `targets` has an undefined tensor for each result that the kernel writes in place.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack stack,
                 const std::vector<at::Tensor>& targets) {
  op.callBoxed(stack);
  const std::vector<at::Tensor> results = tensors_in(stack);
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const at::Tensor& target = targets[index];
    const at::Tensor& result = results.at(index);
    if (target.defined() && target.numel() > 0) {
      TORCH_CHECK(result.sizes() == target.sizes() && result.strides() == target.strides() &&
                      result.dtype() == target.dtype(),
                  "the layout of a result of ", op.operator_name(), " depends on values");
      std::memcpy(target.mutable_data_ptr(), result.const_data_ptr(), target.storage().nbytes());
    }
  }
}

void queue_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, torch::jit::pop(*stack, op.schema().arguments().size()));
  const std::shared_ptr<const Layout> layout = layout_of(call);
  std::vector<at::Tensor> touched;
  std::vector<at::Tensor> operands;
  for (const auto& [tensor, is_read, is_written] : call.operands) {
    if (is_written) {
      resize_to(tensor, layout->operands[operands.size()]);
    }
    // CUDA's kernel, like the CPU's, takes only the shape of the pool's input.
    if (op.schema().name() == "aten::max_pool2d_with_indices_backward" && operands.size() == 1) {
      operands.push_back(detail::make_dataless_tensor(c10::kCPU, TensorMeta::of(tensor)));
      continue;
    }
    operands.push_back(on_host(tensor, is_written));
    touched.insert(touched.end(), is_read && is_written ? 2 : 1, tensor);
  }
  torch::jit::Stack results;
  std::vector<at::Tensor> targets;
  for (const c10::IValue& result : layout->results) {
    results.push_back(map_tensors(result, [&](const at::Tensor& model) {
      if (const int origin = layout->origins[targets.size()]; origin >= 0) {
        targets.emplace_back();
        return call.operands.at(origin).tensor;
      }
      const TensorMeta meta = TensorMeta::of(model);
      touched.push_back(
          detail::make_tensor(detail::allocate_storage(kDevice, meta.extent_bytes()), meta));
      targets.push_back(on_host(touched.back()));
      return touched.back();
    }));
  }
  // A number, as from item(), is known already.
  if (const std::int64_t bytes = bytes_of(touched);
      bytes > 0 && (results.empty() || !targets.empty())) {
    const std::uint64_t seed =
        call.generator_position
            ? draw_seed(call.arguments[*call.generator_position].toOptional<at::Generator>())
            : 0;
    submit({.bytes = bytes - unread_bytes(call, results), .flops = flops_of(call, results)},
           are_computed(touched),
           [op, arguments = call.arguments_for(c10::kCPU, operands, seed), targets] {
             run_on_host(op, arguments, targets);
           });
  }
  stack->insert(stack->end(), results.begin(), results.end());
}

void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

bool ignores_data(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return (alias != nullptr && !alias->isWrite()) || schema.name() == "aten::set_" ||
         schema.name() == "aten::is_set_to";
}

/// These are composites, which on an unknown device end in an op that the CPU lacks.
bool chooses_a_backend(const c10::FunctionSchema& schema) {
  return schema.name() == "aten::convolution" || schema.name() == "aten::_convolution" ||
         schema.name() == "aten::convolution_backward";
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  register_tensor_kernels(library);
  register_dropout_kernel(library);
  register_product_kernels(library);
  register_attention_kernels(library);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      continue;
    }
    if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
        (chooses_a_backend(op->schema()) &&
         op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd))) {
      library.impl(c10::toString(name).c_str(),
                   ignores_data(op->schema())
                       ? torch::CppFunction::makeFromBoxedFunction<&call_cpu_kernel>()
                       : torch::CppFunction::makeFromBoxedFunction<&queue_cpu_kernel>());
    }
  }
}

}  // namespace refleet::simulated
