// What a fused kernel computes: scalar ops on the elements of an iteration space.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/DimVector.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "interop/tensor/storages.h"

namespace refleet::detail {

/// Each computes in float32. A flag is 0 or 1.
enum class ScalarOp : std::uint8_t {
  kLoad,
  /// An element of a mask that kernels/mask_packing.h has packed, in the order of the results.
  kMask,
  kConstant,
  /// The position along the last axis.
  kColumn,
  /// Whether the element lies in a range.
  kInside,

  kCopy,
  kNegate,
  kRelu,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  /// The first, or 0 where the second is <= 0.
  kGate,
  /// The first times the second, plus the third.
  kMultiplyAdd,

  kEqual,
  /// The second where the first is not 0, and else the third.
  kSelect,
  /// Of the first, the bit that the second numbers.
  kBit,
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

  /// Along the last axis.
  kSum,
  kMax,
};

/// Also the name of its function in a generated kernel.
std::string_view name_of(ScalarOp op);

inline bool is_reduction(ScalarOp op) {
  return op >= ScalarOp::kSum;
}

struct FusedExpr {
  /// One op, whose result is rounded to `dtype`.
  struct Node {
    ScalarOp op = ScalarOp::kCopy;
    c10::ScalarType dtype = c10::kFloat;
    /// Earlier nodes.
    c10::SmallVector<int, 3> operands;
    /// Which load, constant or range it is.
    int index = 0;
    bool operator==(const Node&) const = default;
  };

  /// Positions `first` to `end` along an axis.
  struct Range {
    int axis = 0;
    std::int64_t first = 0;
    std::int64_t end = 0;
    bool operator==(const Range&) const = default;
  };

  /// How the kernel reads its input of the same index.
  struct Load {
    c10::ScalarType dtype = c10::kFloat;
    /// By axis, in elements.
    c10::DimVector strides;
    /// At most one for each axis. The input starts where they do, and is not read outside them.
    c10::SmallVector<int, 2> ranges;
    /// For a packed mask, which has no strides: its element for the first of the results'.
    std::int64_t mask_first = 0;
    [[nodiscard]] bool is_mask() const { return strides.empty(); }
    bool operator==(const Load&) const = default;
  };

  /// The elements lie in the result's storage in the order of the iteration space.
  struct Result {
    int node = 0;
    TensorMeta meta;
    /// It has one element for each row, which is each stretch along the last axis.
    bool is_per_row = false;
  };

  [[nodiscard]] std::int64_t numel() const;
  [[nodiscard]] bool reduces() const;
  /// It reduces, or has a result for each row.
  [[nodiscard]] bool is_by_row() const;
  /// Whether element k of the input is read for element k of the results, and for no other.
  [[nodiscard]] bool reads_in_order(const Load& load) const;
  /// The shape and strides of the input, at offset 0.
  [[nodiscard]] TensorMeta meta_of(const Load& load) const;
  /// For people: its ops in order, as in "<silu mul>".
  [[nodiscard]] std::string summary() const;
  /// Equal exactly for equal expressions.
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
