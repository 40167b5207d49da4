// A program's ops in running order, with what happens to memory at each.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// Starts the all-reduce of one bucket of gradients.
struct Collective {
  int bucket = 0;
  /// Its line in the printed program.
  std::string text;
};

/// One run of an op. An op that is recomputed has several.
struct Instruction {
  OpId op = kNone;
  /// The values that nothing needs afterwards. An in-place op may write those without a copy.
  std::vector<ValueId> frees;
  /// The dying operand that takes the result, or kNone, and the overload that writes it there.
  ValueId reused = kNone;
  std::optional<c10::OperatorHandle> overload;
  /// For a gradient that goes to the optimizer's accumulator and not to `.grad`: the weight's
  /// index.
  int weight = kNone;
  /// The collectives that start after the op.
  std::vector<Collective> collectives;
};

using Schedule = std::vector<Instruction>;

}  // namespace refleet::detail
