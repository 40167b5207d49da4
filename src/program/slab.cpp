#include "program/slab.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>
#include <vector>

namespace refleet::detail {
namespace {

/// With other sizes, and strides in the same order with no gaps.
Geometry resized(Geometry geometry, const AxisMap& map, const c10::DimVector& sizes) {
  std::vector<int> order(map.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int at) { return geometry.strides[at]; });
  std::int64_t stride = 1;
  for (const int at : order) {
    geometry.sizes[at] = map[at] == kNone ? geometry.sizes[at] : sizes[map[at]];
    if (geometry.strides[at] != 0) {
      geometry.strides[at] = std::exchange(stride, stride * geometry.sizes[at]);
    }
  }
  geometry.offset = 0;
  return geometry;
}

/// ATen then orders a result's dimensions by their sizes, which a slab does not keep.
bool has_equal_strides(const Operand& operand) {
  const auto& [dtype, sizes, strides, offset, conjugated, negated] = operand.ref.geometry;
  std::set<std::int64_t> seen;
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    if (sizes[at] > 1 && strides[at] != 0 && !seen.insert(strides[at]).second) {
      return true;
    }
  }
  return false;
}

/// Of the largest tensor. A result is taken to be of float32, and as long along other dimensions as
/// the first operand.
std::int64_t widest_bytes(const Op& op, const Axes& axes, const c10::DimVector& sizes) {
  std::int64_t widest = 0;
  for (std::size_t index = 0; index < op.operands.size(); ++index) {
    const Geometry& operand = op.operands[index].ref.geometry;
    widest = std::max(widest, resized(operand, axes.operands[index], sizes).extent_bytes());
  }
  std::int64_t result = sizeof(float);
  for (const int axis : axes.results[0]) {
    result *= axis == kNone ? 1 : sizes[axis];
  }
  return std::max(widest, result);
}

/// An axis of size 1 would say nothing of the layout.
c10::DimVector slab_sizes(const Op& op, const Axes& axes, std::int64_t most_bytes) {
  c10::DimVector sizes = axes.sizes;
  while (widest_bytes(op, axes, sizes) > most_bytes) {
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

std::optional<Slab> Slab::of(const Op& whole, std::int64_t most_bytes) {
  const std::optional<Axes> axes = axes_of(whole);
  if (!axes || widest_bytes(whole, *axes, axes->sizes) <= most_bytes ||
      std::ranges::any_of(whole.operands, has_equal_strides)) {
    return std::nullopt;
  }
  const c10::DimVector sizes = slab_sizes(whole, *axes, most_bytes);
  Slab slab{.op = whole,
            .axes = *axes,
            .scale = static_cast<double>(c10::multiply_integers(axes->sizes)) /
                     static_cast<double>(c10::multiply_integers(sizes))};
  for (std::size_t index = 0; index < whole.operands.size(); ++index) {
    Geometry& geometry = slab.op.operands[index].ref.geometry;
    geometry = resized(geometry, axes->operands[index], sizes);
  }
  return slab;
}

Geometry Slab::whole_result(std::size_t index, const Geometry& geometry) const {
  return resized(geometry, axes.results[index], axes.sizes);
}

}  // namespace refleet::detail
