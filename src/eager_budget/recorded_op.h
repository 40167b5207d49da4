// One recorded op, which can run again.
#pragma once

#include <ATen/core/Generator.h>

#include <functional>
#include <optional>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

struct RecordedOp {
  /// Makes a dropout mask again from its bits, which are the value `bits`.
  static RecordedOp unpacking(const TensorRef& bits, const TensorRef& mask);

  struct Prepared {
    torch::jit::Stack stack;
    /// After the run, the storages of `op.made`.
    std::vector<c10::Storage> made;
  };

  /// `take` gives an operand's contents, once for each value. The op will write in place into
  /// those that nobody else holds.
  [[nodiscard]] Prepared prepare(const std::function<c10::Storage(ValueId)>& take) const;
  void run(Prepared& prepared) const;

  Op op;
  /// For a random op: the generator, and a copy from before the op.
  at::Generator generator;
  at::Generator state;
};

/// The bits of the mask that the op has just drawn, if it is one and packing it is worth while.
std::optional<at::Tensor> pack_drawn_mask(const Op& op, const at::Tensor& result);

}  // namespace refleet::detail
