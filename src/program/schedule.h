// A program's ops in running order, with what happens to memory at each.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "program/program.h"

namespace refleet::detail {

struct Instruction {
  OpId op = kNone;
  /// The values that nothing needs afterwards. An in-place op may write those without a copy.
  std::vector<ValueId> frees;
  /// The dying operand that takes the result, or kNone, and the overload that writes it there.
  ValueId reused = kNone;
  std::optional<c10::OperatorHandle> overload;
};

using Schedule = std::vector<Instruction>;

}  // namespace refleet::detail
