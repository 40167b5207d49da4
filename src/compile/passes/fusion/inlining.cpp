// Combines fused expressions. Each has its own axes: if the producer is x[a, b] = exp(y[a, b]) and
// a reader loads x[j, i], then the reader must compute exp(y[j, i]). Views are only strides here,
// so the mapping a = j, b = i is found from addresses.
#include <c10/util/strides.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "compile/passes/fusion/bound_expr.h"

namespace refleet::detail {
namespace {

using Range = FusedExpr::Range;
using Ranges = ExprBuilder::Ranges;

/// A larger kernel would not fit a GPU's registers, nor the interpreter's share of the L1 cache.
constexpr std::size_t kMaxFusedNodes = 96;
constexpr std::size_t kMaxFusedLoads = 16;

/// Expresses an expression's old axes in new ones. The position along old axis j is origin[j], plus
/// `step` times the position along each new axis whose `target` is j.
struct AxisMapping {
  struct Axis {
    int target = kNone;
    std::int64_t step = 1;
  };

  static AxisMapping identity(std::size_t rank) {
    AxisMapping mapping{.origin = c10::DimVector(rank)};
    for (int axis = 0; std::cmp_less(axis, rank); ++axis) {
      mapping.axes.push_back({.target = axis});
    }
    return mapping;
  }

  /// One for each new axis.
  c10::SmallVector<Axis, 5> axes;
  c10::DimVector origin;
  /// The ranges of the new axes in which the old positions are in bounds.
  Ranges valid;
};

bool has_range_on(const FusedExpr& expr, int axis) {
  return std::ranges::count(expr.ranges, axis, &Range::axis) > 0;
}

/// Copies nodes, with all that they depend on, into an expression that has other axes.
class NodeCopier {
 public:
  /// Returns the node that replaces a load, or kNone to copy the load.
  using Substitute = std::function<int(int load)>;

  NodeCopier(const BoundExpr& from, AxisMapping mapping, ExprBuilder& to,
             Substitute substitute = {})
      : from_(from),
        mapping_(std::move(mapping)),
        to_(to),
        substitute_(std::move(substitute)),
        copies_(from.expr.nodes.size(), kNone) {}

  int copy(int id) {
    if (copies_[id] == kNone) {
      copies_[id] = first_copy(from_.expr.nodes[id]);
    }
    return copies_[id];
  }

  BoundExpr copy_results() {
    for (std::size_t index = 0; const auto& [node, meta, is_per_row] : from_.expr.results) {
      to_.add_result(copy(node), {.value = from_.outputs[index++], .meta = meta}, is_per_row);
    }
    return to_.finish();
  }

 private:
  int first_copy(const FusedExpr::Node& node) {
    if (node.op == ScalarOp::kLoad) {
      const int substitute = substitute_ ? substitute_(node.index) : kNone;
      return substitute != kNone ? substitute : copy_load(node.index);
    }
    if (node.op == ScalarOp::kConstant) {
      return to_.constant(from_.expr.constants[node.index]);
    }
    if (node.op == ScalarOp::kInside) {
      return to_.inside(mapped(from_.expr.ranges[node.index]));
    }
    c10::SmallVector<int, 3> operands;
    for (const int operand : node.operands) {
      operands.push_back(copy(operand));
    }
    return to_.apply(node.op, node.dtype, operands);
  }

  /// The range in the new axes. At most one of them may map to its axis, and with a step of 1.
  [[nodiscard]] Range mapped(const Range& range) const {
    const std::int64_t first = range.first - mapping_.origin[range.axis];
    const std::int64_t end = range.end - mapping_.origin[range.axis];
    const auto* found = std::ranges::find(mapping_.axes, range.axis, &AxisMapping::Axis::target);
    if (found == mapping_.axes.end()) {
      return {.end = first <= 0 && end > 0 ? to_.sizes()[0] : 0};
    }
    const auto axis = static_cast<int>(found - mapping_.axes.begin());
    return {.axis = axis,
            .first = std::max<std::int64_t>(first, 0),
            .end = std::min(end, to_.sizes()[axis])};
  }

  int copy_load(int index) {
    const FusedExpr::Load& load = from_.expr.loads[index];
    BoundExpr::Input input = from_.inputs[index];
    input.offset += std::inner_product(load.strides.begin(), load.strides.end(),
                                       mapping_.origin.begin(), std::int64_t{0});
    Ranges ranges = mapping_.valid;
    for (const int own : load.ranges) {
      const Range& range = from_.expr.ranges[own];
      input.offset -= range.first * load.strides[range.axis];
      const Range next = mapped(range);
      if (auto* same = std::ranges::find(ranges, next.axis, &Range::axis); same != ranges.end()) {
        same->first = std::max(same->first, next.first);
        same->end = std::min(same->end, next.end);
      } else {
        ranges.push_back(next);
      }
    }
    c10::DimVector strides;
    for (const auto [target, step] : mapping_.axes) {
      strides.push_back(target == kNone ? 0 : step * load.strides[target]);
    }
    for (const Range& range : ranges) {
      input.offset += range.first * strides[range.axis];
    }
    return to_.load(input, load.dtype, strides, ranges);
  }

  const BoundExpr& from_;
  AxisMapping mapping_;
  ExprBuilder& to_;
  Substitute substitute_;
  std::vector<int> copies_;
};

BoundExpr remapped(const BoundExpr& bound, c10::IntArrayRef sizes, AxisMapping mapping) {
  ExprBuilder builder(sizes, bound.expr.exact);
  return NodeCopier(bound, std::move(mapping), builder).copy_results();
}

/// Splits an axis in two, the second of size `inner`. Returns whether that was possible.
bool split_axis(BoundExpr& bound, int axis, std::int64_t inner) {
  c10::DimVector sizes = bound.expr.sizes;
  if (inner <= 1 || sizes[axis] <= inner || sizes[axis] % inner != 0 ||
      has_range_on(bound.expr, axis) || (axis + 1 == std::ssize(sizes) && bound.needs_rows())) {
    return false;
  }
  AxisMapping mapping = AxisMapping::identity(sizes.size());
  mapping.axes.insert(mapping.axes.begin() + axis, {.target = axis, .step = inner});
  sizes[axis] /= inner;
  sizes.insert(sizes.begin() + axis + 1, inner);
  bound = remapped(bound, sizes, std::move(mapping));
  return true;
}

/// Gives `reader` rows as long as those of `producer`. Returns whether that was possible.
bool align_rows(BoundExpr& reader, const BoundExpr& producer) {
  const std::int64_t columns = producer.expr.sizes.back();
  if (!reader.needs_rows() && reader.expr.numel() * columns == producer.expr.numel()) {
    // The reader has one element for each row. Append an axis along which nothing changes.
    c10::DimVector sizes = reader.expr.sizes;
    AxisMapping mapping = AxisMapping::identity(sizes.size());
    mapping.axes.emplace_back();
    sizes.push_back(columns);
    reader = remapped(reader, sizes, std::move(mapping));
    for (FusedExpr::Result& result : reader.expr.results) {
      result.is_per_row = true;
    }
  }
  return reader.expr.sizes.back() == columns ||
         split_axis(reader, static_cast<int>(reader.expr.sizes.size()) - 1, columns);
}

/// How a reader's load maps to the axes of the producer whose result it loads.
struct LoadFit {
  std::optional<AxisMapping> mapping;
  /// If there is no mapping yet, splitting this axis of the reader at `inner` may give one.
  int axis = kNone;
  std::int64_t inner = 0;
};

/// Matches each stride of a load to an axis of the dense tensor of `sizes` that the load reads.
LoadFit fit_addresses(const BoundExpr& reader, int index, c10::IntArrayRef sizes) {
  const FusedExpr::Load& load = reader.expr.loads[index];
  const c10::DimVector extents = reader.expr.meta_of(load).sizes;
  const c10::DimVector dense = c10::contiguous_strides(sizes);
  AxisMapping mapping{.axes = decltype(AxisMapping::axes)(extents.size())};
  for (std::size_t target = 0; target < sizes.size(); ++target) {
    mapping.origin.push_back(reader.inputs[index].offset / dense[target] % sizes[target]);
  }
  c10::DimVector farthest = mapping.origin;
  for (int axis = static_cast<int>(extents.size()); axis-- > 0;) {
    const std::int64_t stride = load.strides[axis];
    if (stride == 0 || extents[axis] == 1) {
      continue;
    }
    const auto target = static_cast<int>(
        std::ranges::find_if(dense, [&](std::int64_t own) { return own <= stride; }) -
        dense.begin());
    const std::int64_t step = stride / dense[target];
    farthest[target] += step * (extents[axis] - 1);
    if (stride % dense[target] != 0 || farthest[target] >= sizes[target]) {
      return {.axis = axis, .inner = sizes[target] / step};
    }
    mapping.axes[axis] = {.target = target, .step = step};
  }
  for (const int own : load.ranges) {
    const Range& range = mapping.valid.emplace_back(reader.expr.ranges[own]);
    if (const auto [target, step] = mapping.axes[range.axis]; target != kNone) {
      mapping.origin[target] -= step * range.first;
    }
  }
  return {.mapping = std::move(mapping)};
}

/// Whether the producer's ranges and rows are still ranges and rows along the reader's axes.
bool keeps_structure(const AxisMapping& mapping, const BoundExpr& producer) {
  const auto is_one_axis = [&](int target) {
    int count = 0;
    for (const AxisMapping::Axis& axis : mapping.axes) {
      count += axis.target != target ? 0 : axis.step == 1 ? 1 : 2;
    }
    return count <= 1;
  };
  const auto last = static_cast<int>(producer.expr.sizes.size()) - 1;
  const auto readers_last = static_cast<int>(mapping.axes.size()) - 1;
  return std::ranges::all_of(producer.expr.ranges, is_one_axis, &Range::axis) &&
         (!producer.needs_rows() ||
          (is_one_axis(last) && mapping.axes.back().target == last && mapping.origin[last] == 0 &&
           std::ranges::count(mapping.valid, readers_last, &Range::axis) == 0));
}

LoadFit fit_load(const BoundExpr& reader, int index, const BoundExpr& producer,
                 const FusedExpr::Result& result) {
  const c10::IntArrayRef sizes = producer.expr.sizes;
  const FusedExpr::Load& load = reader.expr.loads[index];
  if (load.dtype != result.meta.dtype || (result.is_per_row && load.strides.back() != 0)) {
    return {};
  }
  LoadFit found =
      fit_addresses(reader, index, sizes.slice(0, sizes.size() - (result.is_per_row ? 1 : 0)));
  if (found.mapping && result.is_per_row) {
    found.mapping->axes.back().target = static_cast<int>(sizes.size()) - 1;
    found.mapping->origin.push_back(0);
  }
  return !found.mapping || keeps_structure(*found.mapping, producer) ? found : LoadFit();
}

const FusedExpr::Result* result_for(const BoundExpr& bound, ValueId value) {
  const auto found = std::ranges::find(bound.outputs, value);
  return found == bound.outputs.end() ? nullptr
                                      : &bound.expr.results[found - bound.outputs.begin()];
}

}  // namespace

BoundExpr permuted(const BoundExpr& bound, std::span<const int> order) {
  AxisMapping mapping{.origin = c10::DimVector(order.size())};
  c10::DimVector sizes;
  for (const int axis : order) {
    mapping.axes.push_back({.target = axis});
    sizes.push_back(bound.expr.sizes[axis]);
  }
  return remapped(bound, sizes, std::move(mapping));
}

BoundExpr simplified(const BoundExpr& bound) {
  const FusedExpr& expr = bound.expr;
  AxisMapping mapping{.origin = c10::DimVector(expr.sizes.size())};
  c10::DimVector sizes;
  for (int axis = 0; axis < std::ssize(expr.sizes); ++axis) {
    const bool is_last = axis + 1 == std::ssize(expr.sizes);
    const bool is_row = is_last && bound.needs_rows();
    if (expr.sizes[axis] == 1 && !is_row && !(is_last && sizes.empty())) {
      continue;
    }
    const int outer = sizes.empty() ? kNone : mapping.axes.back().target;
    const auto runs_on = [&](const FusedExpr::Load& load) {
      return load.strides[outer] == load.strides[axis] * expr.sizes[axis];
    };
    if (outer != kNone && !is_row && !has_range_on(expr, outer) && !has_range_on(expr, axis) &&
        std::ranges::all_of(expr.loads, runs_on)) {
      mapping.axes.back().target = axis;
      sizes.back() *= expr.sizes[axis];
    } else {
      mapping.axes.push_back({.target = axis});
      sizes.push_back(expr.sizes[axis]);
    }
  }
  return remapped(bound, sizes, std::move(mapping));
}

std::optional<BoundExpr> inlined(BoundExpr reader, const BoundExpr& producer) {
  if (producer.needs_rows() && !align_rows(reader, producer)) {
    return std::nullopt;
  }
  std::vector<std::optional<AxisMapping>> mappings;
  while (mappings.size() < reader.inputs.size()) {
    const auto index = static_cast<int>(mappings.size());
    const FusedExpr::Result* result = result_for(producer, reader.inputs[index].value);
    const LoadFit found =
        result == nullptr ? LoadFit() : fit_load(reader, index, producer, *result);
    if (result == nullptr || found.mapping) {
      mappings.push_back(found.mapping);
    } else if (found.axis != kNone && split_axis(reader, found.axis, found.inner)) {
      mappings.clear();
    } else {
      return std::nullopt;
    }
  }
  ExprBuilder builder(reader.expr.sizes, reader.expr.exact);
  const auto substitute = [&](int index) {
    const std::optional<AxisMapping>& mapping = mappings[index];
    return mapping ? NodeCopier(producer, *mapping, builder)
                         .copy(result_for(producer, reader.inputs[index].value)->node)
                   : kNone;
  };
  BoundExpr whole = simplified(
      NodeCopier(reader, AxisMapping::identity(reader.expr.sizes.size()), builder, substitute)
          .copy_results());
  const bool fits =
      whole.expr.nodes.size() <= kMaxFusedNodes && whole.inputs.size() <= kMaxFusedLoads;
  return fits ? std::optional(std::move(whole)) : std::nullopt;
}

std::optional<BoundExpr> merged(BoundExpr later, const BoundExpr& earlier,
                                std::span<const ValueId> stored) {
  if ((earlier.needs_rows() && !align_rows(later, earlier)) ||
      later.expr.numel() != earlier.expr.numel()) {
    return std::nullopt;
  }
  ExprBuilder builder(std::move(later));
  for (const ValueId value : stored) {
    const auto& [node, meta, is_per_row] = *result_for(earlier, value);
    c10::DimVector strides = c10::contiguous_strides(builder.sizes());
    for (std::int64_t& stride : strides) {
      stride /= is_per_row ? builder.sizes().back() : 1;
    }
    builder.add_result(builder.load({.value = value}, meta.dtype, strides),
                       {.value = value, .meta = meta}, is_per_row);
  }
  BoundExpr both = builder.finish();
  // Only the first result can overwrite an input, so the largest goes first.
  std::vector<FusedExpr::Result>& results = both.expr.results;
  const auto largest =
      std::ranges::max_element(
          results, {}, [](const FusedExpr::Result& result) { return result.meta.extent_bytes(); }) -
      results.begin();
  std::swap(results[0], results[largest]);
  std::swap(both.outputs[0], both.outputs[largest]);
  return inlined(std::move(both), earlier);
}

}  // namespace refleet::detail
