// A small call that stands for an op whose tensors are too large to make.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/axes.h"
#include "ir/program.h"

namespace refleet::detail {

struct OpSample {
  /// Nothing if no tensor of the op passes `most_bytes`, or if it cannot be cut.
  static std::optional<OpSample> of(const Op& whole, std::int64_t most_bytes);

  /// The whole op's result, given the slab's.
  [[nodiscard]] TensorMeta whole_result(std::size_t index, const TensorMeta& meta) const;

  Op op;
  /// Of the whole op.
  Axes axes;
  /// How many times the slab's work the whole op does.
  double scale = 1;
};

}  // namespace refleet::detail
