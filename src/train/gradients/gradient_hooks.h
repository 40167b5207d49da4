// Hands each gradient to the window as soon as an eager backward has made it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "interop/autograd/nodes.h"
#include "train/gradients/gradient_accumulator.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

/// For one backward. A gradient that the loss's graph does not announce shows a backward inside
/// this one, as torch's reentrant checkpoints run. No gradient is then known to be complete, so the
/// rest stay in `.grad` for the window's finish().
class GradientHooks {
 public:
  GradientHooks(const Weights& weights, GradientAccumulator& accumulator, const at::Tensor& loss,
                bool met_nesting);
  GradientHooks(const GradientHooks&) = delete;
  GradientHooks& operator=(const GradientHooks&) = delete;
  ~GradientHooks();

  void end_backward() { has_ended_ = true; }
  [[nodiscard]] bool met_nesting() const { return met_nesting_; }
  /// Whether another backward has reached a weight since this one ended.
  [[nodiscard]] bool met_stray_gradient() const { return met_stray_gradient_; }

 private:
  class Hook;

  void on_gradient(int weight);

  GradientAccumulator& accumulator_;
  std::vector<std::pair<NodePointer, std::uintptr_t>> hooks_;
  std::vector<bool> expected_;
  /// By bucket: how many gradients are still to come.
  std::vector<int> missing_;
  int complete_buckets_ = 0;
  bool met_nesting_;
  bool has_ended_ = false;
  bool met_stray_gradient_ = false;
};

}  // namespace refleet::detail
