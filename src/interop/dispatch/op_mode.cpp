#include "interop/dispatch/op_mode.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include "base/format.h"
#include "interop/autocast/autocast_scope.h"

namespace refleet::detail {

OpMode OpMode::current(c10::DeviceType device, c10::DispatchKeySet keys) {
  return {.grad_enabled = c10::GradMode::is_enabled(),
          .autocast = autocast_dtype(device),
          .device = device,
          .keys = keys};
}

void OpMode::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  const c10::AutoGradMode grad_mode(grad_enabled);
  if (!autocast) {
    op.callBoxed(stack);
    return;
  }
  const auto restore = c10::make_scope_exit([this, dtype = at::autocast::get_autocast_dtype(device),
                                             cached = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_enabled(device, false);
    at::autocast::set_autocast_dtype(device, dtype);
    at::autocast::set_autocast_cache_enabled(cached);
  });
  at::autocast::set_autocast_enabled(device, true);
  at::autocast::set_autocast_dtype(device, *autocast);
  at::autocast::set_autocast_cache_enabled(false);
  op.redispatchBoxed(keys, &stack);
}

KernelScope::KernelScope()
    : grad_mode_(false),
      excluded_(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                c10::autocast_dispatch_keyset.add(kCastKey)) {}

FreshAutocastCache::FreshAutocastCache() {
  at::autocast::clear_cache();
}

FreshAutocastCache::~FreshAutocastCache() {
  at::autocast::clear_cache();
}

KernelSettings current_kernel_settings(c10::DeviceType device) {
  at::Context& context = at::globalContext();
  const bool on_cpu = device == c10::kCPU;
  const auto precision = [&](at::Float32Op op) {
    return static_cast<int>(context.float32Precision(
        on_cpu ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA, op));
  };
  return {at::get_num_threads(),
          static_cast<int>(c10::get_default_dtype_as_scalartype()),
          precision(at::Float32Op::MATMUL),
          precision(at::Float32Op::CONV),
          context.deterministicAlgorithms(),
          on_cpu ? context.userEnabledMkldnn() : context.userEnabledCuDNN(),
          on_cpu ? context.userEnabledNNPACK() : context.benchmarkCuDNN(),
          on_cpu ? context.deterministicMkldnn() : context.deterministicCuDNN()};
}

std::string describe_settings(c10::DeviceType device) {
  at::Context& context = at::globalContext();
  const auto autocast = [](c10::DeviceType type) {
    return c10::toString(autocast_dtype(type).value_or(c10::ScalarType::Undefined));
  };
  std::string text = format("{} {} {} ", autocast(c10::kCPU), autocast(device),
                            c10::Join(" ", current_kernel_settings(device)));
  for (const bool flag : {c10::GradMode::is_enabled(), c10::InferenceMode::is_enabled(),
                          torch::autograd::AnomalyMode::is_enabled(),
                          at::autocast::is_autocast_cache_enabled(), context.userEnabledFlashSDP(),
                          context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                          context.userEnabledCuDNNSDP(), context.allowFP16BF16ReductionMathSDP()}) {
    text += flag ? '1' : '0';
  }
  if (const auto lists = ActiveCastLists::current().lists) {
    text += lists->description();
  }
  return text;
}

}  // namespace refleet::detail
