// What a fused kernel computes, on any device. The kernel visits each position of an iteration
// space, and there evaluates a list of nodes, each a scalar op on earlier ones. For silu(x) * y:
//
//   0: load x    1: silu(0)    2: load y    3: mul(1, 2), which is the result
//
// A row is a run of positions along the last axis. Reductions work only along rows.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>
#include <c10/util/SmallVector.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "interop/tensor/storages.h"

namespace refleet::detail {

/// Every op computes in float32, on operands a, b and c. A boolean is 0 or 1. Code relies on the
/// order of this list.
enum class ScalarOp : std::uint8_t {
  kLoad,
  kMask,  ///< An element of a packed mask (ops/mask_packing.h), read in the order of the results.
  kConstant,
  kColumn,  ///< The position along the last axis.
  kInside,  ///< Whether the position lies in a range.

  kCopy,
  kNegate,
  kRelu,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kGate,         ///< a, or 0 where b <= 0.
  kMultiplyAdd,  ///< a * b + c, rounded once.

  kEqual,
  kSelect,  ///< b where a is not 0, and else c.
  kBit,     ///< Bit number b of a.
  kExp,
  kLog,
  kSqrt,
  kRsqrt,
  kSin,
  kCos,
  kTanh,
  kErf,
  kSigmoid,
  kSilu,
  kGelu,
  kGeluTanh,
  /// These take the result's gradient, then the function's argument.
  kSiluBackward,
  kGeluBackward,
  kGeluTanhBackward,

  /// Reductions of a row.
  kSum,
  kMax,
};

/// The op's name in printed programs. Generated kernels call the function `op_<name>`.
std::string_view name_of(ScalarOp op);

inline bool is_reduction(ScalarOp op) {
  return op >= ScalarOp::kSum;
}

struct FusedExpr {
  /// One op, whose result is rounded to `dtype`.
  struct Node {
    ScalarOp op = ScalarOp::kCopy;
    c10::ScalarType dtype = c10::kFloat;
    /// The indices of earlier nodes.
    c10::SmallVector<int, 3> operands;
    /// The index into `loads`, `constants` or `ranges`, for an op that has no operands.
    int index = 0;
    bool operator==(const Node&) const = default;
  };

  /// Positions `first` up to `end` along an axis, such as one operand's share of a `cat`.
  struct Range {
    int axis = 0;
    std::int64_t first = 0;
    std::int64_t end = 0;
    bool operator==(const Range&) const = default;
  };

  /// How the kernel reads its input of the same index.
  struct Load {
    c10::ScalarType dtype = c10::kFloat;
    /// For each axis, in elements.
    c10::DimVector strides;
    /// Indices of ranges, at most one for each axis. The input begins where they begin, and is not
    /// read outside them.
    c10::SmallVector<int, 2> ranges;
    /// For a packed mask, which has no strides: the mask's element for the first position.
    std::int64_t mask_first = 0;
    [[nodiscard]] bool is_mask() const { return strides.empty(); }
    bool operator==(const Load&) const = default;
  };

  /// The elements lie in the result's storage in the order of the iteration space.
  struct Result {
    int node = 0;
    TensorMeta meta;
    /// The result has one element for each row, and not for each position.
    bool is_per_row = false;
  };

  [[nodiscard]] std::int64_t numel() const { return c10::multiply_integers(sizes); }
  [[nodiscard]] bool reduces() const { return std::ranges::any_of(nodes, is_reduction, &Node::op); }
  /// Whether the expression reduces, or has a result with one element for each row.
  [[nodiscard]] bool is_by_row() const;
  /// Whether element k of the input is read for element k of the results, and for no other.
  [[nodiscard]] bool reads_in_order(const Load& load) const;
  /// The shape and strides of the input, at offset 0.
  [[nodiscard]] TensorMeta meta_of(const Load& load) const;
  /// For people: its ops in order, as in "<silu mul>".
  [[nodiscard]] std::string summary() const;
  /// A string that two expressions share only if they are equal.
  [[nodiscard]] std::string key() const;

  c10::DimVector sizes;
  std::vector<Node> nodes;
  std::vector<Load> loads;
  std::vector<Range> ranges;
  std::vector<float> constants;
  /// The largest first.
  std::vector<Result> results;
  /// Each node must give the bits of ATen's op.
  bool exact = true;
};

}  // namespace refleet::detail
