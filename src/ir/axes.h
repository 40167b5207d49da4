// Along which axes an op can be cut into independent pieces, in the manner of einsum.
#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// By dimension of a tensor: the op's axis that it runs along, or kNone if each piece needs it
/// whole.
using AxisMap = c10::SmallVector<int, 5>;

/// Pieces along an axis that a result lacks add up to that result.
struct Axes {
  /// By axis.
  c10::DimVector sizes;
  std::vector<AxisMap> operands;
  std::vector<AxisMap> results;
  /// False for a mean, whose pieces have the result's form but do not add up to it.
  bool adds_up = true;
};

/// A range along each axis.
struct Box {
  c10::DimVector starts;
  c10::DimVector sizes;
};

/// Nothing for an op that we cannot cut. It needs only the operands. One that writes in place
/// writes its first operand.
std::optional<Axes> axes_of(const Op& op);

/// The part of a tensor that a piece reads or makes, in the same storage.
TensorMeta cut(TensorMeta whole, const AxisMap& map, const Box& box);

}  // namespace refleet::detail
