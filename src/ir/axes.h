// Says how an op can be cut into independent pieces, for tiling and for trying an op on a small
// sample. As in einsum, an op has axes, and each dimension of its operands and results runs along
// one of them: a matrix product [i, k] x [k, j] -> [i, j] has three.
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

/// If an op is cut along an axis that a result lacks, such as k, the result is the sum of the
/// pieces.
struct Axes {
  /// The length of each axis.
  c10::DimVector sizes;
  std::vector<AxisMap> operands;
  std::vector<AxisMap> results;
  /// False for a mean, whose pieces have the result's shape but do not add up to it.
  bool adds_up = true;
};

/// One piece of an op: a range along each axis.
struct Box {
  c10::DimVector starts;
  c10::DimVector sizes;
};

/// Returns nothing for an op that we cannot cut. The op needs no results yet. An in-place op is cut
/// only if it writes its first operand.
std::optional<Axes> axes_of(const Op& op);

/// The part of a tensor that a piece reads or makes, in the same storage.
TensorMeta cut(TensorMeta whole, const AxisMap& map, const Box& box);

}  // namespace refleet::detail
