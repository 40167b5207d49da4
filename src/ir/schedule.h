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
  /// For people.
  std::string text;
};

struct Instruction {
  OpId op = kNone;
  /// The values that nothing needs afterwards. An in-place op may write those without a copy.
  std::vector<ValueId> frees;
  /// The dying operand that takes the result, or kNone, and the overload that writes it there.
  ValueId reused = kNone;
  std::optional<c10::OperatorHandle> overload;
  /// For a gradient that goes to an optimizer's window, in place of `.grad`: the weight's index.
  int weight = kNone;
  /// They follow the op.
  std::vector<Collective> collectives;
};

using Schedule = std::vector<Instruction>;

}  // namespace refleet::detail
