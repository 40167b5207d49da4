// Tiling for code that runs as written. A large matrix product, such as a language model's logits,
// is not run when the code calls it, but *deferred*. So are the ops that follow, for as long as
// they can be tiled. Once the code needs a value, the deferred ops run a tile at a time.
//
// Unless the code looks at the loss before backward, a tile's backward then follows its forward at
// once, and nothing is computed twice.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "deferred/deferred_roots.h"
#include "deferred/deferred_tensor.h"
#include "deferred/deferring_step.h"
#include "interop/dispatch/op_info.h"

namespace refleet::detail {

/// For one thread at a time. `step` is null outside a budget's scope.
class Deferrer {
 public:
  /// Unless it `starts` deferring, it only serves ops on tensors that are deferred already.
  explicit Deferrer(bool starts);

  /// Call with each op. Returns true if it has put the results on the stack. Otherwise the caller
  /// runs the op, whose operands now have their memory.
  bool take(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
            torch::jit::Stack& stack, DeferringStep* step);
  /// Computes the storages, and with them every small value that this deferrer has put off.
  /// `reader` names what needs the storages, for the report.
  void compute(std::vector<c10::Storage> storages, std::string_view reader, DeferringStep* step);
  /// Call if weights may later be freed by resizing. The ops deferred so far keep their memory.
  void before_weights_are_freed();
  /// Call when a step has ended. What is still deferred is computed only if some code asks for it.
  void end_step();

 private:
  /// The root of an op that makes a large value from others, or null.
  [[nodiscard]] DeferredRoots::Root root_for(const c10::OperatorHandle& handle, const OpInfo& info,
                                             std::span<const c10::IValue> arguments,
                                             std::span<const c10::Storage> deferred_operands,
                                             DeferringStep* step) const;
  /// Without a `root`, the op must have a deferred operand.
  bool try_defer(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
                 torch::jit::Stack& stack, std::shared_ptr<const DeferredRoot> root,
                 DeferringStep* step);
  /// Makes an op on a large value compute its selected operands again.
  void reselect_operands(DeferredOp& deferred, std::span<const at::Tensor> tensors) const;
  void hold_operands(DeferredOp& deferred, std::span<const at::Tensor> tensors);
  void before_writes(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments,
                     DeferringStep* step);
  void forget_dead(DeferringStep* step);

  bool starts_;
  /// The deferred storages of this step.
  std::vector<WeakStorage> storages_;
  std::vector<std::weak_ptr<HeldOperand>> held_;
  DeferredRoots roots_;
  /// Selected values that have been computed. A product's rounding depends on its tiles, so `x ==
  /// x.amax()`, as in amax's backward, holds only if both sides come from the same run.
  std::vector<std::pair<WeakStorage, DeferredValue>> selections_;
};

}  // namespace refleet::detail
