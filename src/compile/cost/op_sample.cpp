#include "compile/cost/op_sample.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <set>
#include <vector>

#include "ir/pieces.h"

namespace refleet::detail {
namespace {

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
  std::int64_t largest = axes.result_numel(sizes) * static_cast<std::int64_t>(sizeof(float));
  // Of its operand, an op such as new_zeros takes only the dtype and the device.
  for (std::size_t index = 0; index < op.operands.size() && !op.name().starts_with("aten::new_");
       ++index) {
    const TensorMeta& operand = op.operands[index].ref.meta;
    largest = std::max(largest, resized(operand, axes.operands[index], sizes).extent_bytes());
  }
  return largest;
}

/// Halves the longest axis until the op fits, but never to size 1, which would hide the layout.
c10::DimVector sample_sizes(const Op& op, const Axes& axes, std::int64_t most_bytes) {
  c10::DimVector sizes = axes.sizes;
  std::vector<AxisMap> maps = axes.operands;
  maps.push_back(axes.results[0]);
  while (largest_bytes(op, axes, sizes) > most_bytes) {
    int longest = kNone;
    for (const AxisMap& map : maps) {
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
  return axes && largest_bytes(whole, *axes, axes->sizes) > most_bytes
             ? of_any_size(whole, most_bytes)
             : std::nullopt;
}

std::optional<OpSample> OpSample::of_any_size(const Op& whole, std::int64_t most_bytes) {
  const std::optional<Axes> axes = axes_of(whole);
  if (!axes || std::ranges::any_of(whole.operands, has_equal_strides)) {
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
    if (whole.name().starts_with("aten::new_")) {
      sample.op.operands[index].ref.value = kNone;
    }
  }
  resize_arguments(sample.op, *axes, sizes);
  return sample;
}

TensorMeta OpSample::whole_result(std::size_t index, const TensorMeta& meta) const {
  return resized(meta, axes.results[index], axes.sizes);
}

}  // namespace refleet::detail
