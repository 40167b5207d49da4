// Intercepts the gradients of autograd's leaves (weights, mostly) that outlive the step, so that a
// capture records each accumulation and never touches `.grad`.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/step_function.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <unordered_set>

#include "interop/autograd/nodes.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

class Leaves {
 public:
  using OnGradient = std::function<void(const at::Tensor& leaf, const at::Tensor& gradient)>;

  Leaves(const StepFunction& function, OnGradient on_gradient);
  Leaves(const Leaves&) = delete;
  Leaves& operator=(const Leaves&) = delete;
  ~Leaves();

  /// Call with each tensor that exists before the step, whether or not the step will use it.
  void add_outside(const at::Tensor& tensor);
  /// Call with each view of such a tensor, as detach() gives. The view's gradient is left alone.
  void add_inside(const at::Tensor& tensor);
  /// Call with each operand whose memory outlives the step. Refuses one with an older history.
  void add_operand(const at::Tensor& tensor);
  /// Searches the loss's autograd graph for leaves that were no op's operand.
  void add_leaves_of(const at::Tensor& loss,
                     const std::function<bool(const at::Tensor&)>& outlives_step);

 private:
  struct InstalledHook {
    NodePointer accumulator;
    const torch::autograd::FunctionPreHook* hook;
  };

  void intercept(const at::Tensor& tensor);

  const StepFunction& function_;
  OnGradient on_gradient_;
  std::uint64_t first_sequence_number_;
  std::unordered_map<const c10::TensorImpl*, WeakTensor> inside_;
  std::unordered_map<const c10::TensorImpl*, WeakTensor> with_history_;
  std::unordered_map<const c10::TensorImpl*, InstalledHook> hooks_;
};

}  // namespace refleet::detail
