// Produces the results of each op in a dry run: a capture in which the step's code runs on fake
// storages, and the step's tensors are never written. An op's results get their layouts from the
// first of these that has them:
// - the program that the run follows, or the same call anywhere in an earlier program or this one;
// - a small sample of the op;
// - the op's kernel, with zeros in place of what has not been computed.
// An op that shows values to the code gives true ones. They come from the followed program's own
// run, or else from a program of just the ops that they need.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/capture/capture.h"
#include "compile/capture/follower.h"
#include "compile/capture/result_layouts.h"
#include "compile/capture/rng_states.h"
#include "compile/cost/op_profiler.h"

namespace refleet::detail {

class DryRunner {
 public:
  /// `options` must have a `similar` program, and outlive the runner.
  DryRunner(const Program& program, Buffers& buffers, RngStates& rng_states,
            RealValues& real_values, const CaptureOptions& options);

  /// As OpRunner::run(). Returns the layouts, or null for an op that no program will hold.
  std::shared_ptr<const ResultLayouts> run(Op& op, const OpInfo& info, TracedOperands operands,
                                           c10::DispatchKeySet keys, torch::jit::Stack& stack);
  /// Call with each op just before it joins the program. Completes its cost, and returns the op of
  /// an earlier program that it stands for, or null.
  const Op* complete(Op& op);

  /// Whether the step needs a capture that runs its kernels. Its code may have caught the error.
  [[nodiscard]] bool has_given_up() const { return has_given_up_; }
  /// What a program threw while it computed a value for the code, or null.
  [[nodiscard]] const std::exception_ptr& error() const { return error_; }
  [[nodiscard]] std::int64_t peak_bytes() const { return meter_ ? meter_->peak() : 0; }

 private:
  /// An op of `program`, and its layouts.
  struct KnownCall {
    const Program* program = nullptr;
    OpId op = kNone;
    std::shared_ptr<const ResultLayouts> layouts;
  };

  std::shared_ptr<const ResultLayouts> produce(Op& op, const OpInfo& info, TracedOperands operands,
                                               torch::jit::Stack& stack);
  std::shared_ptr<const ResultLayouts> take_from_run(const Op& op, TracedOperands operands,
                                                     torch::jit::Stack& stack);
  std::shared_ptr<const ResultLayouts> take_from_sample(Op& op);
  /// Runs the kernel on zeros where that is safe, and else on true values.
  std::shared_ptr<const ResultLayouts> run_for_layouts(Op& op, TracedOperands operands,
                                                       torch::jit::Stack& stack);
  std::shared_ptr<const ResultLayouts> run_kernel(Op& op, TracedOperands operands,
                                                  bool needs_values, torch::jit::Stack& stack);
  ComputedValues compute_operands(const Op& op, TracedOperands operands);
  /// Call before the first kernel of our own, which needs the memory that a run holds.
  void depart();
  [[noreturn]] void give_up();

  const Program& program_;
  Buffers& buffers_;
  RngStates& rng_states_;
  RealValues& real_values_;
  const CaptureOptions& options_;
  Follower follower_;
  OpProfiler profiler_;
  std::optional<c10::Stream> callers_stream_;
  std::unique_ptr<MemoryMeter> meter_;

  /// For the op that is being recorded: the program that has it next, and else its key in `calls_`.
  const Capture* followed_ = nullptr;
  std::string key_;
  std::shared_ptr<const ResultLayouts> layouts_;
  /// Whether its cost is that of the same call.
  bool has_cost_ = false;
  /// Whether all ops so far have the names of the similar program's.
  bool is_similar_ = true;

  /// Empty until the run departs from the earlier programs.
  std::unordered_map<std::string, KnownCall> calls_;
  bool has_given_up_ = false;
  std::exception_ptr error_;
};

}  // namespace refleet::detail
