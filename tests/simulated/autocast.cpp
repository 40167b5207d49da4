// Autocast with CUDA's lists. The kernels are boxed, since torch's templates take long to compile.
#include <ATen/autocast_mode.h>

#include "simulated/call.h"

namespace refleet::simulated {
namespace {

constexpr c10::DeviceType kType = c10::kPrivateUse1;

using at::autocast::CastPolicy;

at::ScalarType dtype_for(CastPolicy policy, const torch::jit::Stack& arguments) {
  at::ScalarType dtype = at::autocast::get_autocast_dtype(kType);
  if (policy == CastPolicy::promote) {
    for (const at::Tensor& tensor : tensors_in(arguments)) {
      dtype = at::autocast::prioritize(dtype, tensor, kType);
    }
  }
  return policy == CastPolicy::fp32 ? at::kFloat : dtype;
}

template <CastPolicy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (kPolicy == CastPolicy::fp32_set_opt_dtype) {
    c10::IValue& dtype = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kType)) {
      dtype = at::kFloat;
    }
  } else {
    const at::ScalarType dtype = dtype_for(kPolicy, arguments);
    for (c10::IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, kType);
      });
    }
  }
  stack->insert(stack->end(), arguments.begin(), arguments.end());
  op.callBoxed(stack);
}

template <CastPolicy kPolicy>
void register_list(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&cast_and_call<kPolicy>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
// NOLINTBEGIN(bugprone-suspicious-missing-comma): a name and its overload are joined
#define NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
  register_list<CastPolicy::lower_precision_fp>(library, {AT_FORALL_LOWER_PRECISION_FP(NAME)});
  register_list<CastPolicy::fp32>(library, {AT_FORALL_FP32(NAME)});
  register_list<CastPolicy::fp32>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  register_list<CastPolicy::fp32_set_opt_dtype>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(NAME)});
  register_list<CastPolicy::promote>(library, {AT_FORALL_PROMOTE(NAME)});
#undef NAME
  // NOLINTEND(bugprone-suspicious-missing-comma)
}

}  // namespace refleet::simulated
