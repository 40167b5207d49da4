// Which ops can put their result in the buffer of an operand that is no longer needed.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// How an op that returns a new tensor can write it over a dying operand instead.
struct Reuse {
  /// Empty when the result is a gradient, which then is the operand itself.
  std::optional<c10::OperatorHandle> overload;
  std::vector<ValueId> candidates;
};

/// Nothing if reuse could change a bit of the result. `inputs` are the program's.
std::optional<Reuse> find_reuse(const Program& program, const Op& op,
                                std::span<const at::Tensor> inputs);

}  // namespace refleet::detail
