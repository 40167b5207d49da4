#include "compile/cost/op_sample.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

namespace refleet::detail {
namespace {

/// `meta` with the given sizes along its axes, and strides in the same order with no gaps.
TensorMeta resized(TensorMeta meta, const AxisMap& map, const c10::DimVector& sizes) {
  std::vector<int> order(map.size());
  std::iota(order.rbegin(), order.rend(), 0);
  // A dimension of size 1 shares its stride with the next one out, and must keep doing so.
  std::ranges::stable_sort(order, {},
                           [&](int at) { return std::pair(meta.strides[at], meta.sizes[at] > 1); });
  std::int64_t stride = 1;
  for (const int at : order) {
    meta.sizes[at] = map[at] == kNone ? meta.sizes[at] : sizes[map[at]];
    if (meta.strides[at] != 0) {
      meta.strides[at] = std::exchange(stride, stride * meta.sizes[at]);
    }
  }
  meta.offset = 0;
  return meta;
}

/// ATen then orders a result's dimensions by their sizes, which a sample does not keep.
bool has_equal_strides(const Operand& operand) {
  const auto& [dtype, sizes, strides, offset, conjugated, negated] = operand.ref.meta;
  std::set<std::int64_t> seen;
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    if (sizes[at] > 1 && strides[at] != 0 && !seen.insert(strides[at]).second) {
      return true;
    }
  }
  return false;
}

/// The op's largest tensor at these sizes. A result is taken to be of float32, and as long along
/// other dimensions as the first operand.
std::int64_t largest_bytes(const Op& op, const Axes& axes, const c10::DimVector& sizes) {
  std::int64_t largest = 0;
  for (std::size_t index = 0; index < op.operands.size(); ++index) {
    const TensorMeta& operand = op.operands[index].ref.meta;
    largest = std::max(largest, resized(operand, axes.operands[index], sizes).extent_bytes());
  }
  std::int64_t result = sizeof(float);
  for (const int axis : axes.results[0]) {
    result *= axis == kNone ? 1 : sizes[axis];
  }
  return std::max(largest, result);
}

/// Halves the longest axis until the op fits, but never to size 1, which would hide the layout.
c10::DimVector sample_sizes(const Op& op, const Axes& axes, std::int64_t most_bytes) {
  c10::DimVector sizes = axes.sizes;
  while (largest_bytes(op, axes, sizes) > most_bytes) {
    int longest = kNone;
    for (const AxisMap& map : axes.operands) {
      for (const int axis : map) {
        if (axis != kNone && sizes[axis] > (longest == kNone ? 2 : sizes[longest])) {
          longest = axis;
        }
      }
    }
    if (longest == kNone) {
      break;
    }
    sizes[longest] = (sizes[longest] + 1) / 2;
  }
  return sizes;
}

}  // namespace

std::optional<OpSample> OpSample::of(const Op& whole, std::int64_t most_bytes) {
  const std::optional<Axes> axes = axes_of(whole);
  if (!axes || largest_bytes(whole, *axes, axes->sizes) <= most_bytes ||
      std::ranges::any_of(whole.operands, has_equal_strides)) {
    return std::nullopt;
  }
  const c10::DimVector sizes = sample_sizes(whole, *axes, most_bytes);
  OpSample sample{.op = whole,
                  .axes = *axes,
                  .scale = static_cast<double>(c10::multiply_integers(axes->sizes)) /
                           static_cast<double>(c10::multiply_integers(sizes))};
  for (std::size_t index = 0; index < whole.operands.size(); ++index) {
    TensorMeta& meta = sample.op.operands[index].ref.meta;
    meta = resized(meta, axes->operands[index], sizes);
  }
  return sample;
}

TensorMeta OpSample::whole_result(std::size_t index, const TensorMeta& meta) const {
  return resized(meta, axes.results[index], axes.sizes);
}

}  // namespace refleet::detail
