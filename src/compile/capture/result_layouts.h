// What an op has returned, without the data. It is enough to give the step's code results that look
// the same, on fake storages, when the op is called again.
#pragma once

#include <ATen/core/stack.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/cost/op_profiler.h"

namespace refleet::detail {

/// Equal for calls whose results have the same layouts, unless those depend on values.
std::string key_of_call(const Op& op);

class ResultLayouts {
 public:
  /// Call after `op` has run on `operands`.
  ResultLayouts(const Op& op, TracedOperands operands, std::span<const c10::IValue> results);
  /// For an op that returns only single tensors, or its first operand if it works in place.
  ResultLayouts(const Op& op, const OpProfile& profile);

  /// Replaces the op's arguments on the stack with fake results.
  void replay(const Op& op, TracedOperands operands, torch::jit::Stack& stack) const;

 private:
  struct Result {
    enum class Kind : std::uint8_t { kLiteral, kNew, kOperand, kViewOfOperand, kViewOfResult };

    Kind kind = Kind::kLiteral;
    /// Of the operand, or of the earlier result.
    int index = kNone;
    std::int64_t bytes = 0;
    c10::Device device = c10::kCPU;
    /// For a view of an operand, the offset counts from the operand's.
    TensorMeta meta;
  };

  /// The results as they were, with an undefined tensor for each that is no literal.
  torch::jit::Stack skeleton_;
  /// Lists flattened.
  std::vector<Result> results_;
  /// The operands that the op has given another shape, as `out=` does.
  std::vector<Result> resized_;
};

}  // namespace refleet::detail
