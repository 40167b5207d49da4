#include "compile/passes/tiling/row_layouts.h"

#include <algorithm>
#include <vector>

#include "ir/axes.h"
#include "ir/pieces.h"

namespace refleet::detail {

/// Starts at each softmax and nll_loss, and follows its classes through the axes of other ops.
class RowLayouts::Finder {
 public:
  Finder(const Program& program, const Uses& uses, std::int64_t large_bytes)
      : program_(program), uses_(uses), large_bytes_(large_bytes) {}

  std::unordered_map<ValueId, Classes> run() {
    for (const Op& op : program_.ops) {
      if ((op.has(OpFact::kSoftmax) || op.name().starts_with("aten::nll_loss2d")) && axes_of(op)) {
        const TensorMeta& scores = op.operands[op.name().ends_with("backward") ? 1 : 0].ref.meta;
        const auto rank = std::ssize(scores.sizes);
        const std::int64_t dim = op.has(OpFact::kSoftmax) ? argument_named(op, "dim").toInt() : 1;
        mark_tensors(op, kNone, scores.sizes[(dim + rank) % rank]);
      }
    }
    while (!pending_.empty()) {
      const ValueId value = pending_.back();
      pending_.pop_back();
      for (const OpId id : ops_of(value)) {
        follow(program_.ops[id], value);
      }
    }
    return std::move(found_);
  }

 private:
  [[nodiscard]] std::vector<OpId> ops_of(ValueId value) const {
    std::vector<OpId> ops = uses_.readers[value];
    ops.push_back(program_.values[value].producer);
    return ops;
  }

  template <typename Visit>
  static void for_each_dimension(const Op& op, const Visit& visit) {
    if (const std::optional<Axes> axes = axes_of(op)) {
      for_each_ref(op, *axes, [&](const TensorRef& ref, const AxisMap& map) {
        for (std::size_t at = 0; at < std::min(map.size(), ref.meta.sizes.size()); ++at) {
          visit(ref, at, map[at]);
        }
      });
    }
  }

  void follow(const Op& op, ValueId value) {
    const Classes classes = found_.at(value);
    for_each_dimension(op, [&](const TensorRef& ref, std::size_t at, int axis) {
      if (ref.value == value && ref.meta.sizes[at] == classes.count &&
          ref.meta.strides[at] == classes.inner) {
        mark_tensors(op, axis, classes.count);
      }
    });
  }

  void mark_tensors(const Op& op, int class_axis, std::int64_t count) {
    for_each_dimension(op, [&](const TensorRef& ref, std::size_t at, int axis) {
      if (axis == class_axis && ref.meta.sizes[at] == count && count > 1 &&
          ref.meta.strides[at] > 1) {
        mark(ref, count, ref.meta.strides[at]);
      }
    });
  }

  void mark(const TensorRef& ref, std::int64_t count, std::int64_t stride) {
    if (producer_of(program_, ref.value) == nullptr || found_.contains(ref.value) ||
        program_.values[ref.value].bytes <= large_bytes_) {
      return;
    }
    const std::int64_t numel = numel_of_value(program_, ref);
    const Classes classes{.outer = numel / (count * stride), .count = count, .inner = stride};
    const auto can_move = [&](const TensorRef& view) {
      return view.value != ref.value || classes.moved_last(view.meta);
    };
    const auto has_only_such_views = [&](OpId id) {
      return std::ranges::all_of(program_.ops[id].operands, can_move, &Operand::ref) &&
             std::ranges::all_of(program_.ops[id].results, can_move);
    };
    if (numel % (count * stride) == 0 &&
        std::ranges::all_of(ops_of(ref.value), has_only_such_views)) {
      found_.emplace(ref.value, classes);
      pending_.push_back(ref.value);
    }
  }

  const Program& program_;
  const Uses& uses_;
  std::int64_t large_bytes_;
  std::unordered_map<ValueId, Classes> found_;
  std::vector<ValueId> pending_;
};

RowLayouts::RowLayouts(const Program& program, const Uses& uses, std::int64_t large_bytes)
    : classes_(Finder(program, uses, large_bytes).run()) {}

TensorMeta RowLayouts::of(const TensorRef& ref) const {
  const auto found = classes_.find(ref.value);
  return found == classes_.end() ? ref.meta : found->second.moved_last(ref.meta).value_or(ref.meta);
}

std::optional<TensorMeta> RowLayouts::Classes::moved_last(const TensorMeta& view) const {
  const TensorMeta stored = contiguous_meta(view.dtype, {outer, count, inner});
  TensorMeta moved = stored;
  moved.strides = {count * inner, 1, count};
  return relocated(view, stored, moved);
}

}  // namespace refleet::detail
