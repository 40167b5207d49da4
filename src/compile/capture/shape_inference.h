// Lets a capture pass over ops on wide tensors, which a tiled program never holds whole.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <vector>

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Such an op runs on a small slab, which gives its results' layout and a guess of its time. Its
/// wide results are hollow, and the others zero. All that follows from them is nonsense, so the
/// capture must start again, without sketching, if the step's code looks at any of it.
class ShapeInference {
 public:
  /// Results of more than `large_bytes` are wide. `is_timed` says that a plan will use the times.
  ShapeInference(const Program& program, std::int64_t large_bytes, bool is_timed);

  /// If the op has a wide result or a hollow operand, and can be sketched, replaces its arguments
  /// on the stack with its results and returns true.
  bool sketch(Op& op, torch::jit::Stack& stack);
  /// For an op that shows them to the user's code. Throws a Refusal if they may be nonsense.
  void require_real_operands(const Op& op) const;
  /// For an op that is about to run. Throws a Refusal if nonsense could fail an assertion on the
  /// device, since the process could not use the device again.
  void require_safe_operands(const Op& op) const;
  /// Call with each op that is recorded.
  void follow(const Op& op);
  [[nodiscard]] bool has_sketched() const { return has_sketched_; }
  [[nodiscard]] bool is_wide(const Value& value) const {
    return value.device == program_.device && value.bytes > large_bytes_;
  }

 private:
  [[nodiscard]] bool is_nonsense(const Operand& operand) const;
  [[nodiscard]] bool reads_nonsense(const Op& op) const;

  const Program& program_;
  std::int64_t large_bytes_;
  OpProfiler profiler_;
  /// By value.
  std::vector<bool> is_nonsense_;
  bool has_sketched_ = false;
};

}  // namespace refleet::detail
