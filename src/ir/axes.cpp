#include "ir/axes.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>
#include <unordered_map>

#include "ir/editing.h"

namespace refleet::detail {
namespace {

using Rule = std::optional<Axes> (*)(const Op&);

const c10::DimVector& sizes_of(const Op& op, std::size_t operand) {
  return op.operands[operand].ref.meta.sizes;
}

AxisMap identity(std::size_t rank) {
  AxisMap map(rank);
  std::iota(map.begin(), map.end(), 0);
  return map;
}

AxisMap whole(std::size_t rank) {
  return AxisMap(rank, kNone);
}

/// The map of a tensor of `sizes` that is broadcast to a tensor with `map`.
AxisMap broadcast(const c10::DimVector& sizes, const AxisMap& map,
                  const c10::DimVector& axis_sizes) {
  AxisMap own(map.end() - sizes.size(), map.end());
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    own[index] = own[index] != kNone && sizes[index] == axis_sizes[own[index]] ? own[index] : kNone;
  }
  return own;
}

std::optional<Axes> pointwise(const Op& op) {
  Axes axes;
  for (const Operand& operand : op.operands) {
    const c10::DimVector& sizes = operand.ref.meta.sizes;
    if (sizes.size() > axes.sizes.size()) {
      axes.sizes.insert(axes.sizes.begin(), sizes.size() - axes.sizes.size(), 1);
    }
    for (auto* size = axes.sizes.end() - sizes.size(); const std::int64_t own : sizes) {
      *size = std::max(*size, own);
      ++size;
    }
  }
  const AxisMap all = identity(axes.sizes.size());
  for (const Operand& operand : op.operands) {
    if (!at::is_expandable_to(operand.ref.meta.sizes, axes.sizes)) {
      return std::nullopt;
    }
    axes.operands.push_back(broadcast(operand.ref.meta.sizes, all, axes.sizes));
  }
  axes.results.assign(op.call().handle.schema().returns().size(), all);
  return axes;
}

/// The axes are the batch, the rows, the columns and the inner one.
std::optional<Axes> product(const Op& op) {
  const std::size_t count = op.operands.size();
  const bool adds = op.name().find("add") != std::string::npos;
  if (count != (adds ? 3U : 2U)) {
    return std::nullopt;
  }
  const c10::DimVector& left = sizes_of(op, count - 2);
  const c10::DimVector& right = sizes_of(op, count - 1);
  const bool is_batched = op.name().ends_with("bmm");
  const std::size_t rank = is_batched ? 3 : 2;
  if (left.size() != rank || right.size() != rank || left.back() != right[rank - 2] ||
      (adds && !at::is_expandable_to(sizes_of(op, 0),
                                     is_batched ? c10::DimVector{left[0], left[1], right[2]}
                                                : c10::DimVector{left[0], right[1]}))) {
    return std::nullopt;
  }
  const auto map = [&](int row, int column) {
    return is_batched ? AxisMap{0, row, column} : AxisMap{row, column};
  };
  // Each piece of the inner axis would add the first operand again.
  const int inner = adds ? kNone : 3;
  Axes axes{.sizes = {is_batched ? left[0] : 1, left[left.size() - 2], right.back(), left.back()},
            .operands = {map(1, inner), map(inner, 2)},
            .results = {map(1, 2)}};
  if (adds) {
    axes.operands.insert(axes.operands.begin(), broadcast(sizes_of(op, 0), map(1, 2), axes.sizes));
  }
  return axes;
}

/// Which dimensions of the first operand the argument `dim` names. None, or an empty list, names
/// all.
std::optional<std::vector<bool>> named_dimensions(const Op& op) {
  const auto rank = std::ssize(sizes_of(op, 0));
  const c10::IValue dim = op.call().handle.schema().argumentIndexWithName("dim")
                              ? argument_named(op, "dim")
                              : c10::IValue();
  const std::vector<std::int64_t> list = dim.isInt()    ? std::vector{dim.toInt()}
                                         : dim.isNone() ? std::vector<std::int64_t>()
                                                        : dim.toIntVector();
  std::vector<bool> named(rank, list.empty());
  for (const std::int64_t index : list) {
    if (index < -rank || index >= rank) {
      return std::nullopt;
    }
    named[(index + rank) % rank] = true;
  }
  return named;
}

AxisMap all_but(const std::vector<bool>& named) {
  AxisMap map = identity(named.size());
  std::ranges::replace_if(map, [&](int axis) { return named[axis]; }, kNone);
  return map;
}

/// For ops such as softmax and cat, whose tensors have the same sizes except along `dim`.
std::optional<Axes> along_dim(const Op& op) {
  const auto named = named_dimensions(op);
  if (!named) {
    return std::nullopt;
  }
  const AxisMap map = all_but(*named);
  const auto has_rank = [&](const Operand& operand) {
    return operand.ref.meta.sizes.size() == map.size();
  };
  if (!std::ranges::all_of(op.operands, has_rank)) {
    return std::nullopt;
  }
  return Axes{
      .sizes = sizes_of(op, 0), .operands = std::vector(op.operands.size(), map), .results = {map}};
}

std::optional<Axes> reduction(const Op& op) {
  const auto named = named_dimensions(op);
  if (!named) {
    return std::nullopt;
  }
  const bool is_mean = op.name() == "aten::mean";
  AxisMap result = all_but(*named);
  const AxisMap operand =
      op.name().starts_with("aten::sum") || is_mean ? identity(named->size()) : result;
  if (!op.call().handle.schema().argumentIndexWithName("keepdim") ||
      !argument_named(op, "keepdim").toBool()) {
    result.erase(std::ranges::remove(result, kNone).begin(), result.end());
  }
  return Axes{.sizes = sizes_of(op, 0),
              .operands = {operand},
              .results = std::vector(op.call().handle.schema().returns().size(), result),
              .adds_up = !is_mean};
}

std::optional<Axes> layer_norm(const Op& op) {
  const std::size_t normalized = argument_named(op, "normalized_shape").toListRef().size();
  AxisMap rows = identity(sizes_of(op, 0).size());
  if (normalized > rows.size()) {
    return std::nullopt;
  }
  std::fill(rows.end() - normalized, rows.end(), kNone);
  Axes axes{.sizes = sizes_of(op, 0),
            .results = std::vector(op.call().handle.schema().returns().size(), rows)};
  for (const Operand& operand : op.operands) {
    const std::string& name = op.call().handle.schema().arguments()[operand.argument].name();
    axes.operands.push_back(name == "weight" || name == "bias" ? whole(normalized) : rows);
  }
  if (op.name().ends_with("backward")) {
    std::fill(axes.results.begin() + 1, axes.results.end(), whole(normalized));
  }
  return axes;
}

std::optional<Axes> negative_log_likelihood(const Op& op) {
  const bool is_backward = op.name().ends_with("backward");
  const bool is_by_row = argument_named(op, "reduction").toInt() == 0;
  if (op.operands.size() < (is_backward ? 4 : 2)) {
    return std::nullopt;
  }
  Axes axes{.sizes = sizes_of(op, is_backward ? 1 : 0), .adds_up = is_backward || is_by_row};
  if (axes.sizes.size() != 2) {
    return std::nullopt;
  }
  for (const Operand& operand : op.operands) {
    const std::string& name = op.call().handle.schema().arguments()[operand.argument].name();
    AxisMap& map = axes.operands.emplace_back(whole(operand.ref.meta.sizes.size()));
    if (name == "self" || name == "target" || (name == "grad_output" && is_by_row)) {
      if (map.empty()) {
        return std::nullopt;
      }
      map[0] = 0;
    }
  }
  axes.results = is_backward ? std::vector{AxisMap{0, kNone}}
                             : std::vector{is_by_row ? AxisMap{0} : whole(0), whole(0)};
  return axes;
}

Rule rule_for(const Op& op) {
  static const auto rules = [] {
    std::unordered_map<std::string_view, Rule> table;
    const auto add = [&](Rule rule, std::initializer_list<std::string_view> names) {
      for (const std::string_view name : names) {
        table[name] = rule;
      }
    };
    add(pointwise,
        {"_to_copy", "clone", "masked_fill.Scalar", "masked_fill_.Scalar", "gelu", "gelu_backward",
         "silu", "silu_backward", "zeros_like", "ones_like", "native_dropout_backward"});
    add(product, {"mm", "mm.dtype", "addmm", "bmm", "baddbmm"});
    add(along_dim, {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
                    "_log_softmax_backward_data", "cat"});
    add(reduction, {"sum", "sum.dim_IntList", "mean", "mean.dim", "amax", "amin", "max.dim",
                    "argmax", "logsumexp"});
    add(layer_norm, {"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm",
                     "_fused_rms_norm_backward"});
    add(negative_log_likelihood, {"nll_loss_forward", "nll_loss_backward"});
    return table;
  }();
  constexpr std::string_view kPrefix = "aten::";
  if (!op.name().starts_with(kPrefix)) {
    return nullptr;
  }
  const auto found = rules.find(std::string_view(op.name()).substr(kPrefix.size()));
  return found != rules.end()                          ? found->second
         : op.call().handle.hasTag(at::Tag::pointwise) ? pointwise
                                                       : nullptr;
}

bool writes_only_first_operand(const Op& op) {
  const c10::FunctionSchema& schema = op.call().handle.schema();
  return !schema.is_mutable() || (op.operands[0].argument == 0 &&
                                  std::ranges::none_of(schema.arguments(), &c10::Argument::is_out));
}

/// A capture asks before ATen has checked the shapes, and a piece could hide that they are wrong.
bool fits_operands(const Axes& axes, const Op& op) {
  const auto has_sizes = [&](const AxisMap& map, const Operand& operand) {
    return std::ranges::equal(map, operand.ref.meta.sizes, [&](int axis, std::int64_t size) {
      return axis == kNone || size == axes.sizes[axis];
    });
  };
  return std::ranges::equal(axes.operands, op.operands, has_sizes);
}

}  // namespace

std::optional<Axes> axes_of(const Op& op) {
  const Rule rule = op.is_call() && !op.guard && !op.rng() ? rule_for(op) : nullptr;
  if (rule == nullptr) {
    return std::nullopt;
  }
  const auto is_empty = [](const Operand& operand) { return operand.ref.meta.numel() == 0; };
  const auto is_scalar = [](const Operand& operand) { return operand.ref.meta.sizes.empty(); };
  // A tensor that stands for zeros is a literal, which cannot be cut.
  bool has_shaped_literal = false;
  for_each_tensor(
      op.call().arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
        has_shaped_literal = has_shaped_literal || (tensor.defined() && tensor.dim() > 0);
      });
  if (has_shaped_literal || std::ranges::all_of(op.operands, is_scalar) ||
      std::ranges::any_of(op.operands, is_empty) || !writes_only_first_operand(op)) {
    return std::nullopt;
  }
  const std::optional<Axes> axes = rule(op);
  return axes && fits_operands(*axes, op) ? axes : std::nullopt;
}

TensorMeta cut(TensorMeta whole, const AxisMap& map, const Box& box) {
  std::int64_t dense_stride = 1;
  for (std::size_t index = map.size(); index-- > 0;) {
    if (const int axis = map[index]; axis != kNone) {
      whole.offset += box.starts[axis] * whole.strides[index];
      whole.sizes[index] = box.sizes[axis];
    }
    // A kernel gives its result these strides, and can reuse an operand's buffer only if they
    // match.
    if (whole.sizes[index] == 1) {
      whole.strides[index] = dense_stride;
    }
    dense_stride = whole.sizes[index] * whole.strides[index];
  }
  return whole;
}

}  // namespace refleet::detail
