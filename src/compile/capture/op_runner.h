// Produces the results of each op that is captured. Normally it runs the kernel and measures it,
// but it has two ways to skip one:
// - Shape inference, for an op on large tensors, which a tiled program never holds whole, or one
// that
//   would take the capture past its budget. A small sample of the op gives the results' shapes and
//   an estimate of the time. Large results get fake storages and the others zeros. These, and all
//   that is computed from them, are dummy values.
// - The dry run, while a capture repeats an earlier program. An op that reads a placeholder gives
//   nothing of use, and that program knows its shapes and its cost. Little but forward then runs.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <string>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/capture/buffers.h"
#include "compile/capture/inference_rule.h"
#include "compile/capture/plain_memory.h"
#include "compile/capture/rng_states.h"
#include "compile/cost/op_profiler.h"

namespace refleet::detail {

class OpRunner {
 public:
  /// `earlier` is as in CaptureOptions.
  OpRunner(const Program& program, MemoryMeter& meter, RngStates& rng_states,
           const PlainMemory& plain_memory, const Program* earlier, const InferenceRule& rule);

  /// Replaces the op's arguments on the stack with its results, and sets its mode, its use of a
  /// generator and its cost. The temporary bytes still include the results.
  void run(Op& op, const OpInfo& info, TracedOperands operands, bool reads_placeholders,
           c10::DispatchKeySet keys, torch::jit::Stack& stack);
  /// Call with each op that joins the program.
  void note_recorded(const Op& op);
  /// Throws a Refusal, and the capture then starts again and computes what the op needs.
  [[noreturn]] void refuse_dummies(const Op& op, TracedOperands operands);
  /// Says that the next op's operands hold their true values, even those that count as dummies.
  void trust_next_operands() { trusts_operands_ = true; }

  [[nodiscard]] bool has_inferred() const { return fake_bytes_ != kUnlimitedBytes; }
  [[nodiscard]] bool is_dummy(ValueId value) const { return inferred_bytes_behind(value) > 0; }
  /// After refuse_dummies(): the size up to which tensors must be computed, and the op's name.
  [[nodiscard]] std::int64_t needed_bytes() const { return needed_bytes_; }
  [[nodiscard]] const std::string& needed_by() const { return needed_by_; }
  /// What is left of the budget.
  [[nodiscard]] std::int64_t spare_bytes() const;
  /// The cheapest placeholder for the value that the ops to come can work with.
  [[nodiscard]] Buffers::Filling filling_for(ValueId value) const;

 private:
  /// Both return false, and leave the stack alone, for an op that they cannot skip.
  bool infer_shapes(Op& op, TracedOperands operands, torch::jit::Stack& stack);
  bool dry_run(Op& op, torch::jit::Stack& stack) const;
  void run_kernel(Op& op, const OpInfo& info, TracedOperands operands, c10::Device device,
                  c10::DispatchKeySet keys, torch::jit::Stack& stack);
  void require_safe_operands(const Op& op, TracedOperands operands);
  /// The size of tensor above which this op is not run.
  [[nodiscard]] std::int64_t inference_threshold(const Op& op, TracedOperands operands) const;
  [[nodiscard]] const Op* earlier_counterpart(const Op& op) const;
  [[nodiscard]] std::int64_t inferred_bytes_behind(ValueId value) const;
  [[nodiscard]] std::int64_t inferred_bytes_behind(const Op& op) const;

  const Program& program_;
  MemoryMeter& meter_;
  RngStates& rng_states_;
  const PlainMemory& plain_memory_;
  InferenceRule rule_;
  OpProfiler profiler_;
  /// Null once the capture has departed from it.
  const Program* earlier_;
  /// By value: the largest tensor of the inferred ops that it comes from, or 0 for a real value.
  std::vector<std::int64_t> inferred_bytes_;
  /// The same for the generators' states, once dummy values have decided how much an op draws.
  std::int64_t inferred_bytes_of_states_ = 0;
  /// The lowest threshold at which an op was inferred.
  std::int64_t fake_bytes_ = kUnlimitedBytes;
  std::int64_t needed_bytes_ = 0;
  std::string needed_by_;
  bool trusts_operands_ = false;
};

}  // namespace refleet::detail
