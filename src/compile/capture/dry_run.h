// Spares a second capture the kernels whose results would be nonsense anyway.
#pragma once

#include <ATen/core/stack.h>

#include "ir/program.h"

namespace refleet::detail {

/// While a capture keeps repeating an earlier program, that program knows each op's results. An op
/// that reads a stand-in then needs no kernel, which leaves little but forward to run.
class DryRun {
 public:
  /// `earlier` may be null.
  explicit DryRun(const Program* earlier) : earlier_(earlier) {}

  [[nodiscard]] bool is_on_track() const { return earlier_ != nullptr; }

  /// If `op` may be skipped, replaces its arguments on the stack with untouched memory, gives it
  /// the earlier measurements, and returns true.
  bool skip(Op& op, torch::jit::Stack& stack) const;
  /// Call with each op that is recorded.
  void follow(const Op& op);

 private:
  [[nodiscard]] const Op* counterpart(const Op& op) const;

  const Program* earlier_;
  std::size_t next_ = 0;
};

}  // namespace refleet::detail
