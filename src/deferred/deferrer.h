// Tiling for code that runs as written. A large matrix product, such as a language model's logits,
// is not run when the code calls it, but *deferred*. So are the ops that follow, for as long as
// they can be tiled. Once the code needs a value, the deferred ops run a tile at a time.
//
// Unless the code looks at the loss before backward, a tile's backward then follows its forward at
// once, and nothing is computed twice.
#pragma once

#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "deferred/deferred_tensor.h"
#include "interop/dispatch/op_info.h"

namespace refleet::detail {

/// The step of a memory budget in which ops are deferred.
class DeferringStep {
 public:
  struct Memory {
    c10::Device device = c10::kCPU;
    std::int64_t limit = 0;
    /// The limit grows with the step, since the budget is a share of the plain step's peak.
    bool limit_grows = false;
  };

  virtual ~DeferringStep() = default;
  [[nodiscard]] virtual Memory memory() = 0;
  /// What would be free once everything had been evicted.
  [[nodiscard]] virtual std::int64_t spare_bytes() = 0;
  [[nodiscard]] virtual bool awaits_backward() = 0;
  /// The user's source line that is running, or "".
  [[nodiscard]] virtual std::string location() = 0;
  /// Makes room for `bytes`, and runs work of ours that the plain step would not do.
  virtual void run_unrecorded(std::int64_t bytes, c10::function_ref<void()> work) = 0;
  /// What the deferred tensors that are alive would take in the plain step.
  virtual void note_deferred_bytes(std::int64_t bytes) = 0;
  /// A sentence for the report.
  virtual void note_tiling(const std::string& sentence) = 0;
};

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
  /// Call when a step has ended. What is still deferred is computed only if some code asks for it.
  void end_step();

 private:
  /// The root of an op with no deferred operand, or null if that op should run now.
  std::shared_ptr<const DeferredRoot> root_for(const c10::OperatorHandle& handle,
                                               const OpInfo& info,
                                               std::span<const c10::IValue> arguments,
                                               DeferringStep* step) const;
  /// `root` is null for an op with a deferred operand.
  bool try_defer(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
                 torch::jit::Stack& stack, std::shared_ptr<const DeferredRoot> root,
                 DeferringStep* step);
  void hold_operands(DeferredOp& deferred, std::span<const at::Tensor> tensors);
  void before_writes(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments,
                     DeferringStep* step);
  void forget_dead(DeferringStep* step);

  bool starts_;
  /// The deferred storages of this step.
  std::vector<WeakStorage> storages_;
  std::vector<std::weak_ptr<HeldOperand>> held_;
  /// The sizes in elements of this step's large values. Backward makes their gradients from small
  /// tensors, so only the size shows that such an op should be deferred too.
  std::map<std::int64_t, std::shared_ptr<const DeferredRoot>> large_sizes_;
};

}  // namespace refleet::detail
