// Produces the results of each op that is captured. Normally it runs the kernel and measures it,
// but it has two ways to skip one:
// - Shape inference, for an op on large tensors, which a tiled program never holds whole. A small
//   sample of the op gives the results' shapes and an estimate of the time. Large results get fake
//   storages and the others zeros. These, and all that is computed from them, are dummy values.
// - The dry run, while a capture repeats an earlier program. An op that reads a placeholder
// computes
//   nothing of use, and that program knows its shapes and its cost. Little but forward then runs.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/capture/buffers.h"
#include "compile/capture/rng_states.h"
#include "compile/cost/op_profiler.h"

namespace refleet::detail {

class OpRunner {
 public:
  /// `earlier` and `large_bytes` are as in CaptureOptions.
  OpRunner(const Program& program, MemoryMeter& meter, RngStates& rng_states,
           const Program* earlier, std::int64_t large_bytes);

  /// Replaces the op's arguments on the stack with its results, and sets its mode, its use of a
  /// generator and its cost. The temporary bytes still include the results.
  void run(Op& op, const OpInfo& info, TracedOperands operands, bool reads_placeholders,
           c10::DispatchKeySet keys, torch::jit::Stack& stack);
  /// Call with each op that joins the program.
  void note_recorded(const Op& op);
  /// For an op that shows its operands to the user's code. Throws a Refusal if they may be dummy
  /// values, and the capture then starts again without shape inference.
  void require_real_operands(const Op& op) const;

  [[nodiscard]] bool has_inferred() const { return has_inferred_; }
  /// The cheapest placeholder for the value that the ops to come can work with.
  [[nodiscard]] Buffers::Filling filling_for(ValueId value) const;

 private:
  /// Both return false, and leave the stack alone, for an op that they cannot skip.
  bool infer_shapes(Op& op, torch::jit::Stack& stack);
  bool dry_run(Op& op, torch::jit::Stack& stack) const;
  void run_kernel(Op& op, const OpInfo& info, TracedOperands operands, c10::Device device,
                  c10::DispatchKeySet keys, torch::jit::Stack& stack);
  void require_safe_operands(const Op& op) const;
  [[nodiscard]] const Op* earlier_counterpart(const Op& op) const;
  [[nodiscard]] bool may_be_fake(ValueId value) const;
  [[nodiscard]] bool is_dummy(ValueId value) const;
  [[nodiscard]] bool reads_dummy(const Op& op) const;

  const Program& program_;
  MemoryMeter& meter_;
  RngStates& rng_states_;
  std::int64_t large_bytes_;
  OpProfiler profiler_;
  /// Null once the capture has departed from it.
  const Program* earlier_;
  /// By value.
  std::vector<bool> is_dummy_;
  bool has_inferred_ = false;
};

}  // namespace refleet::detail
