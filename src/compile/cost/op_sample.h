// A sample is a smaller call of an op whose own tensors are too large to allocate. Running it shows
// the layout of the op's results, and gives an estimate of its time.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/axes.h"
#include "ir/program.h"

namespace refleet::detail {

struct OpSample {
  /// Nothing if no tensor of the op is over `most_bytes`, or if the op cannot be cut.
  static std::optional<OpSample> of(const Op& whole, std::int64_t most_bytes);
  /// The same for an op of any size, such as one on a thin slice of a tensor that has no memory.
  static std::optional<OpSample> of_any_size(const Op& whole, std::int64_t most_bytes);

  /// The whole op's result, given the sample's.
  [[nodiscard]] TensorMeta whole_result(std::size_t index, const TensorMeta& meta) const;

  Op op;
  /// Of the whole op.
  Axes axes;
  /// How many times the sample's work the whole op does.
  double scale = 1;
};

}  // namespace refleet::detail
