// An op that a step has run, with all that is needed to run it again and get the same results.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "interop/tensor/random_draws.h"
#include "ir/program.h"

namespace refleet::detail {

struct RecordedOp {
  /// The op that restores a dropout mask from its packed `bits`.
  static RecordedOp unpacking(const TensorRef& bits, const TensorRef& mask);

  struct Prepared {
    torch::jit::Stack stack;
    /// After the run, the storages of `op.made`.
    std::vector<c10::Storage> made;
  };

  /// Builds the arguments. `take` gives the contents of each operand value, once. An in-place op
  /// writes into a storage that nobody else holds, and into a copy of any other.
  [[nodiscard]] Prepared prepare(const std::function<c10::Storage(ValueId)>& take) const;
  void run(Prepared& prepared) const;

  Op op;
  DrawLog draws;
};

/// If the op has just drawn a mask that is worth packing, returns the mask at one bit per element.
std::optional<at::Tensor> pack_drawn_mask(const Op& op, const at::Tensor& result);

}  // namespace refleet::detail
