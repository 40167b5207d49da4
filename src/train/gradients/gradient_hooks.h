// Autograd hooks that pass each gradient to the accumulator as soon as an eager backward has
// computed it, so that the all-reduce overlaps the rest of backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "interop/autograd/nodes.h"
#include "train/gradients/accumulator.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

/// The hooks for one backward. A gradient that the loss's graph does not lead to reveals a nested
/// backward, as torch's reentrant checkpoints run. No gradient is then known to be complete, so the
/// rest stay in `.grad` until the accumulator's finish().
class GradientHooks {
 public:
  using HasNode = std::function<bool(torch::autograd::Node*)>;

  /// Which nodes a backward from the loss will run.
  static HasNode graph_of(const at::Tensor& loss);

  GradientHooks(const Weights& weights, Accumulator& accumulator, const HasNode& is_in_graph,
                bool saw_nested_backward);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  void end_backward() { has_ended_ = true; }
  [[nodiscard]] bool saw_nested_backward() const { return saw_nested_backward_; }
  /// Whether another backward has reached a weight since this one ended.
  [[nodiscard]] bool saw_stray_gradient() const { return saw_stray_gradient_; }

 private:
  void on_gradient(int weight);

  Accumulator& accumulator_;
  std::vector<std::pair<NodePointer, std::uintptr_t>> hooks_;
  std::vector<bool> expected_;
  /// By bucket: how many gradients are still to come.
  std::vector<int> missing_;
  int complete_buckets_ = 0;
  bool saw_nested_backward_;
  bool has_ended_ = false;
  bool saw_stray_gradient_ = false;
};

}  // namespace refleet::detail
