// Notices the user's own loss.backward(), so that sharding's stage 2 can reduce and free its
// gradients as they arrive.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>

#include "interop/autograd/nodes.h"
#include "train/gradients/accumulator.h"
#include "train/gradients/gradient_hooks.h"

namespace refleet::detail {

class PlainBackwardHooks {
 public:
  /// Unless the accumulator is open, `begin` runs before a backward's first gradient is stored, and
  /// `end` after its last. `begin` is told whether gradients will be passed on as they arrive.
  PlainBackwardHooks(const Weights& weights, Accumulator& accumulator,
                     std::function<void(bool)> begin, std::function<void()> end);
  PlainBackwardHooks(const PlainBackwardHooks&) = delete;
  PlainBackwardHooks& operator=(const PlainBackwardHooks&) = delete;
  ~PlainBackwardHooks();

  /// Call for each parameter of the optimizer, frozen or not, and again at every step.
  void watch(const at::Tensor& parameter);

  /// Switches off the hooks of any earlier optimizer of the parameter, which may live on as
  /// garbage.
  static void retire_on(const at::Tensor& parameter);

  /// Only one optimizer may send during a backward, since two would mix their messages up on ranks
  /// that use different weights. It holds the result meanwhile. Null if another has it.
  static std::shared_ptr<void> claim_network();

  /// Stops passing gradients on. Returns false if the backward has failed.
  bool end_backward();

 private:
  class Hook;
  struct Watched {
    at::Tensor parameter;
    NodePointer node{};
  };

  void hook_node(Watched& watched);
  void before_gradient();

  const Weights& weights_;
  Accumulator& accumulator_;
  std::function<void(bool)> begin_;
  std::function<void()> end_;
  std::unordered_map<const c10::TensorImpl*, Watched> watched_;
  std::optional<GradientHooks> hooks_;
  /// The running backward's final callback owns it, so it expires if that backward fails. It
  /// says whether that callback has anything left to do.
  std::weak_ptr<bool> backward_;
  bool is_retired_ = false;
  bool saw_nested_backward_ = false;
};

}  // namespace refleet::detail
