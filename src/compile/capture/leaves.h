// Diverts the gradients of leaves that outlive the step, so that a capture never touches `.grad`.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/step_function.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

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

  /// For a tensor that exists before the step, whether or not the step will use it.
  void add_outside(const at::Tensor& tensor);
  /// For an op's result that shares memory with such a tensor, as detach() gives.
  void add_inside(const at::Tensor& tensor);
  /// For an operand whose memory outlives the step. Refuses one with a history from before it.
  void meet(const at::Tensor& tensor);
  /// Finds the leaves that no op has shown.
  void meet_leaves_of(const at::Tensor& loss, const std::function<bool(const at::Tensor&)>& lasts);

 private:
  struct Diversion {
    NodePointer accumulator;
    const torch::autograd::FunctionPreHook* hook;
  };

  void divert(const at::Tensor& tensor);

  const StepFunction& function_;
  OnGradient on_gradient_;
  std::uint64_t first_sequence_number_;
  std::unordered_map<const c10::TensorImpl*, WeakTensor> inside_;
  std::unordered_map<const c10::TensorImpl*, WeakTensor> with_history_;
  std::unordered_map<const c10::TensorImpl*, Diversion> diversions_;
};

}  // namespace refleet::detail
