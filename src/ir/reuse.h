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
  /// The `out` overload to call. Empty for AccumulateGrad, whose operand itself becomes `.grad`.
  std::optional<c10::OperatorHandle> overload;
  std::vector<ValueId> candidates;
};

/// Returns nothing if reuse could change a bit of the result. `inputs` are the program's.
std::optional<Reuse> find_reuse(const Program& program, const Op& op,
                                std::span<const at::Tensor> inputs);

}  // namespace refleet::detail
