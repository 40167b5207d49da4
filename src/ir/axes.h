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
  /// The first result's number of elements, if the axes have these lengths.
  [[nodiscard]] std::int64_t result_numel(const c10::DimVector& lengths) const;

  /// The length of each axis.
  c10::DimVector sizes;
  std::vector<AxisMap> operands;
  std::vector<AxisMap> results;
  /// False if the pieces show the results' layout but do not make them up, as with a mean. Passes
  /// rewrite such an op before tiling, where they can.
  bool adds_up = true;
  /// The kernel fails unless its integer operands are valid indices. Zeros always are.
  bool reads_indices = false;
  /// The position of an argument that gives the first result's sizes, or kNone.
  int size_argument = kNone;
  /// The length of the dimension along which an op such as cat joins its operands.
  std::int64_t joined_length = 1;
};

/// Returns nothing for an op that we cannot cut. The op needs no results yet. An in-place op is cut
/// only if it writes its first operand.
std::optional<Axes> axes_of(const Op& op);

/// Whether the op is a loss such as mse_loss, or its backward: elementwise, but for an argument
/// `reduction`. ATen may return the reduced loss in a storage as large as the operands.
bool is_elementwise_loss(const Op& op);

}  // namespace refleet::detail
