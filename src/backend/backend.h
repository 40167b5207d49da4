// What passes and captures need to know of a kind of device.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>

#include "backend/cuda/kernel_source.h"
#include "backend/fused_expr.h"

namespace refleet::detail {

/// A kernel cannot be built, or gives other results than ATen's ops.
struct KernelError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The op `refleet::fused(Tensor[] inputs, Capsule kernel) -> Tensor[]` runs one.
class FusedKernel : public torch::CustomClassHolder {
 public:
  FusedKernel(FusedExpr expr, c10::Device device) : expr_(std::move(expr)), device_(device) {}

  [[nodiscard]] const FusedExpr& expr() const { return expr_; }
  [[nodiscard]] c10::Device device() const { return device_; }

  /// Does now what a first run would have to. Throws KernelError.
  virtual void prepare() {}
  /// The first result may be an input that is read in the same order.
  virtual void run(std::span<const at::Tensor> inputs, std::span<const at::Tensor> results) = 0;

 private:
  FusedExpr expr_;
  c10::Device device_;
};

/// Null if the argument is something else.
FusedKernel* fused_kernel_in(const c10::IValue& argument);

/// Queues a compiled kernel on the current stream. The tensors are those that it touches.
using Launcher = std::function<void(const Launch&, std::span<const at::Tensor> inputs,
                                    std::span<const at::Tensor> results)>;
/// Throws KernelError.
using Compiler = Launcher (*)(const std::string& source, c10::Device device);

struct Backend {
  /// Runs `work`, waits for it, and returns the seconds that the device took.
  static double time(c10::Device device, c10::function_ref<void()> work);

  /// Equal expressions share a kernel.
  [[nodiscard]] c10::intrusive_ptr<FusedKernel> kernel_for(FusedExpr expr,
                                                           c10::Device device) const;
  /// A generated kernel can hold every ScalarOp but kMask, ranges, and several results. The
  /// interpreter has the ops up to kMultiplyAdd but kColumn and kInside, and one result.
  [[nodiscard]] bool generates_kernels() const { return compiler != nullptr; }
  [[nodiscard]] bool fuses() const { return interprets || generates_kernels(); }

  Compiler compiler = nullptr;
  bool interprets = false;
};

const Backend& backend_for(c10::Device device);

/// For a device from outside torch, before its first step.
void register_backend(c10::DeviceType type, const Backend& backend);

}  // namespace refleet::detail
