// The tensors and arguments of one piece of an op that is cut along its axes (axes.h).
#pragma once

#include <optional>

#include "ir/axes.h"
#include "ir/program.h"

namespace refleet::detail {

/// One piece of an op: a range along each axis.
struct Box {
  c10::DimVector starts;
  c10::DimVector sizes;
};

/// The part of a tensor that a piece reads or makes, in the same storage.
TensorMeta cut(TensorMeta whole, const AxisMap& map, const Box& box);

/// `meta` with the given sizes along its axes, and strides in the same order with no gaps.
TensorMeta resized(TensorMeta meta, const AxisMap& map, const c10::DimVector& sizes);

/// Gives an op that is told its result's sizes, as `zeros` is, these lengths of its axes.
void resize_arguments(Op& op, const Axes& axes, const c10::DimVector& sizes);

/// Given that `to` holds the elements of `from` in another layout or storage, returns the view of
/// `to` that has the elements of `view`. Returns nothing if `from` lacks some of them, or if no
/// strides describe them.
std::optional<TensorMeta> relocated(TensorMeta view, const TensorMeta& from, const TensorMeta& to);

/// Calls `visit(ref, map)` for each operand and each result.
template <typename Visit>
void for_each_ref(const Op& op, const Axes& axes, const Visit& visit) {
  for (std::size_t index = 0; index < op.operands.size(); ++index) {
    visit(op.operands[index].ref, axes.operands[index]);
  }
  for (std::size_t index = 0; index < op.results.size(); ++index) {
    visit(op.results[index], axes.results[index]);
  }
}

/// How many elements of the tensor's dtype its whole value holds.
inline std::int64_t numel_of_value(const Program& program, const TensorRef& ref) {
  return program.values[ref.value].bytes /
         static_cast<std::int64_t>(c10::elementSize(ref.meta.dtype));
}

/// The dimensions longer than 1, from the largest stride to the smallest.
AxisMap storage_order(const TensorMeta& meta);

}  // namespace refleet::detail
