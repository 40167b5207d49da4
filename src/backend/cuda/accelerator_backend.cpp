#include "backend/cuda/accelerator_backend.h"

#include <ATen/ops/mm.h>
#include <ATen/ops/zeros.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "backend/cuda/generated_kernel.h"
#include "interop/dispatch/op_mode.h"

namespace refleet::detail {

bool AcceleratorBackend::supports(Feature feature) const {
  const bool is_like_cuda = feature == Feature::kFusion || feature == Feature::kGeneratedKernels ||
                            feature == Feature::kInPlaceSoftmax;
  return feature == Feature::kAsynchronous || (is_like_cuda && compiler_ != nullptr);
}

/// The answer depends on the GPU's generation and on torch's settings, so a small product is tried.
bool AcceleratorBackend::has_float32_products(c10::Device device, c10::ScalarType dtype) const {
  const KernelScope kernels;
  const at::Tensor matrix = at::zeros({2, 2}, at::device(device).dtype(dtype));
  try {
    return at::mm(matrix, matrix, at::kFloat).defined();
  } catch (const c10::Error&) {
    return false;
  }
}

double AcceleratorBackend::time(c10::Device device, c10::function_ref<void()> work) const {
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  c10::Event start(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  c10::Event end(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  start.record(stream);
  work();
  end.record(stream);
  end.synchronize();
  constexpr double kMilliseconds = 1e-3;
  return kMilliseconds * start.elapsedTime(end);
}

c10::intrusive_ptr<FusedKernel> AcceleratorBackend::make_kernel(FusedExpr expr,
                                                                c10::Device device) const {
  return make_generated_kernel(std::move(expr), device, compiler_);
}

}  // namespace refleet::detail
