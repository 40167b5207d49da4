#include "ir/axes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>
#include <string_view>
#include <unordered_map>

#include "ir/editing.h"

namespace refleet::detail {
namespace {

using Rule = std::optional<Axes> (*)(const Op&);

const c10::DimVector& sizes_of(const Op& op, std::size_t operand) {
  return op.operands[operand].ref.meta.sizes;
}

bool has_argument(const Op& op, std::string_view name) {
  return op.call().handle.schema().argumentIndexWithName(name).has_value();
}

const std::string& argument_name(const Op& op, const Operand& operand) {
  return op.call().handle.schema().arguments()[operand.argument].name();
}

/// The same map for each of the op's results.
std::vector<AxisMap> for_all_results(const Op& op, const AxisMap& map) {
  return std::vector(op.call().handle.schema().returns().size(), map);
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

bool broadcasts(const c10::DimVector& sizes, const AxisMap& map, const c10::DimVector& axis_sizes) {
  return std::equal(sizes.rbegin(), sizes.rend(), map.rbegin(), [&](std::int64_t size, int axis) {
    return axis == kNone || size == 1 || size == axis_sizes[axis];
  });
}

bool has_sizes(const Axes& axes, const AxisMap& map, const c10::DimVector& sizes) {
  return std::ranges::equal(map, sizes, [&](int axis, std::int64_t size) {
    return axis == kNone || size == axes.sizes[axis];
  });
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
  axes.results = for_all_results(op, all);
  return axes;
}

std::optional<Axes> elementwise_loss(const Op& op) {
  std::optional<Axes> axes = pointwise(op);
  const std::int64_t reduction = argument_named(op, "reduction").toInt();
  if (axes && reduction != at::Reduction::None) {
    axes->adds_up = reduction == at::Reduction::Sum;
    axes->results[0] = op.name().ends_with("backward") ? axes->results[0] : whole(0);
  }
  return axes;
}

/// Forward gives backward a buffer, which on a GPU is empty.
std::optional<Axes> log_sigmoid(const Op& op) {
  if (op.operands.size() < 3 || op.operands[2].ref.meta.numel() > 0) {
    std::optional<Axes> axes = pointwise(op);
    if (axes) {
      axes->adds_up = false;
    }
    return axes;
  }
  Op unbuffered = op;
  unbuffered.operands.pop_back();
  std::optional<Axes> axes = log_sigmoid(unbuffered);
  if (axes) {
    axes->operands.push_back(whole(sizes_of(op, 2).size()));
  }
  return axes;
}

/// For ops such as `zeros` and `new_zeros`, which read no operand's data.
std::optional<Axes> factory(const Op& op) {
  Axes axes{.size_argument = op.call().handle.schema().argumentIndexWithName("size").value()};
  axes.sizes = op.call().arguments[axes.size_argument].toDimVector();
  axes.results = {identity(axes.sizes.size())};
  for (const Operand& operand : op.operands) {
    axes.operands.push_back(whole(operand.ref.meta.sizes.size()));
  }
  if (has_argument(op, "stride")) {
    const TensorMeta result{.sizes = axes.sizes,
                            .strides = argument_named(op, "stride").toDimVector()};
    const auto is_negative = [](std::int64_t number) { return number < 0; };
    if (result.strides.size() != result.sizes.size() ||
        std::ranges::any_of(result.sizes, is_negative) ||
        std::ranges::any_of(result.strides, is_negative) || !result.covers(result.numel())) {
      return std::nullopt;
    }
  }
  return axes;
}

std::optional<Axes> identity_matrix(const Op& op) {
  const bool has_columns = has_argument(op, "m");
  Axes axes{.sizes = {argument_named(op, "n").toInt()},
            .results = {{0, has_columns ? 1 : 0}},
            .adds_up = false,
            .size_argument = 0};
  if (has_columns) {
    axes.sizes.push_back(argument_named(op, "m").toInt());
  }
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

/// Which dimensions of the first operand the argument `dim` or `dims` names. None names all.
std::optional<std::vector<bool>> named_dimensions(const Op& op) {
  const auto rank = std::ssize(sizes_of(op, 0));
  const c10::IValue dim = has_argument(op, "dim")    ? argument_named(op, "dim")
                          : has_argument(op, "dims") ? argument_named(op, "dims")
                                                     : c10::IValue();
  const std::vector<std::int64_t> list = dim.isInt()    ? std::vector{dim.toInt()}
                                         : dim.isNone() ? std::vector<std::int64_t>()
                                                        : dim.toIntVector();
  // So does an empty list, except for flip, any and all.
  const bool takes_none = has_argument(op, "dims") || op.name().ends_with(".dims");
  std::vector<bool> named(rank, dim.isNone() || (list.empty() && !takes_none));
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

/// For ops such as softmax, gather and cat, which work along `dim`. The index of a gather may be
/// shorter along other dimensions too, and that of an index_select is a plain list.
std::optional<Axes> along_dim(const Op& op) {
  auto named = named_dimensions(op);
  if (!named) {
    return std::nullopt;
  }
  const bool has_list = op.name().starts_with("aten::index");
  const auto is_whole = [&](const Operand& operand) {
    return has_list &&
           (argument_name(op, operand) == "index" || argument_name(op, operand) == "value");
  };
  Axes axes{.sizes = sizes_of(op, 0), .reads_indices = has_argument(op, "index")};
  for (const Operand& operand : op.operands | std::views::filter(std::not_fn(is_whole))) {
    const c10::DimVector& sizes = operand.ref.meta.sizes;
    if (sizes.size() != named->size()) {
      return std::nullopt;
    }
    for (std::size_t at = 0; at < sizes.size(); ++at) {
      (*named)[at] = (*named)[at] || sizes[at] != axes.sizes[at];
    }
  }
  const AxisMap map = all_but(*named);
  for (const Operand& operand : op.operands) {
    axes.operands.push_back(is_whole(operand) ? whole(operand.ref.meta.sizes.size()) : map);
  }
  axes.results = for_all_results(op, map);
  return axes;
}

/// For the ops that put their operands side by side: cat, stack, and the backward of a slice or a
/// select, which fills the rest with zeros.
std::optional<Axes> joining(const Op& op) {
  const bool adds_dimension = op.name() == "aten::stack" || op.name() == "aten::select_backward";
  Axes axes{.sizes = sizes_of(op, 0), .joined_length = 0};
  const auto rank = std::ssize(axes.sizes) + (adds_dimension ? 1 : 0);
  std::int64_t dim = argument_named(op, "dim").toInt();
  if (dim < -rank || dim >= rank) {
    return std::nullopt;
  }
  dim = (dim + rank) % rank;
  AxisMap map = identity(axes.sizes.size());
  if (adds_dimension) {
    axes.operands.assign(op.operands.size(), map);
    map.insert(map.begin() + dim, kNone);
  } else {
    map[dim] = kNone;
    axes.operands.assign(op.operands.size(), map);
  }
  axes.results = {map};
  for (const Operand& operand : op.operands) {
    if (operand.ref.meta.sizes.size() != axes.sizes.size()) {
      return std::nullopt;
    }
    axes.joined_length += adds_dimension ? 1 : operand.ref.meta.sizes[dim];
  }
  if (op.name().ends_with("backward")) {
    axes.size_argument = 1;
    const c10::DimVector sizes = op.call().arguments[axes.size_argument].toDimVector();
    if (!has_sizes(axes, map, sizes)) {
      return std::nullopt;
    }
    axes.joined_length = sizes[dim];
  }
  return axes;
}

/// For `x[..., list]` and `x[rows, columns]`, read or written. The indices must be adjacent.
std::optional<Axes> indexing(const Op& op) {
  Axes axes{.sizes = sizes_of(op, 0), .reads_indices = true};
  AxisMap map = identity(axes.sizes.size());
  std::size_t index_rank = 0;
  int count = 0;
  for (const Operand& index : op.operands) {
    if (index.element == kNone) {
      continue;
    }
    if (index.element >= std::ssize(map) || index.element != op.operands[1].element + count++ ||
        (index.ref.meta.dtype != at::kLong && index.ref.meta.dtype != at::kInt)) {
      return std::nullopt;
    }
    map[index.element] = kNone;
    index_rank = std::max(index_rank, index.ref.meta.sizes.size());
    axes.operands.push_back(whole(index.ref.meta.sizes.size()));
  }
  if (count == 0 || op.operands[0].argument != 0 ||
      !c10::isFloatingType(op.operands[0].ref.meta.dtype)) {
    return std::nullopt;
  }
  AxisMap picked = map;
  const int first = op.operands[1].element;
  picked.erase(picked.begin() + first, picked.begin() + first + count);
  picked.insert(picked.begin() + first, index_rank, kNone);
  // With every dimension indexed there is no axis to cut, but a sample can be of any size.
  if (count == std::ssize(map) && count > 1) {
    map = identity(count);
    axes.adds_up = false;
  }
  axes.operands.insert(axes.operands.begin(), map);
  const bool writes = has_argument(op, "values");
  if (op.operands.size() > axes.operands.size()) {
    const c10::DimVector& values = op.operands.back().ref.meta.sizes;
    if (values.size() > picked.size() || !broadcasts(values, picked, axes.sizes)) {
      return std::nullopt;
    }
    axes.operands.push_back(broadcast(values, picked, axes.sizes));
  }
  axes.results = {writes ? map : picked};
  return axes;
}

/// For refleet::index_tile and index_add_tile, whose positions run along the tile's axes.
std::optional<Axes> indexing_by_tile(const Op& op) {
  Axes axes{.sizes = sizes_of(op, 0)};
  std::size_t index_rank = 0;
  for (const Operand& operand : op.operands) {
    const std::size_t rank = operand.ref.meta.sizes.size();
    const std::string& name = argument_name(op, operand);
    axes.operands.push_back(name == "tile"        ? identity(rank)
                            : name == "positions" ? AxisMap{operand.element}
                                                  : whole(rank));
    index_rank = name == "indices" ? std::max(index_rank, rank) : index_rank;
  }
  axes.results = {has_argument(op, "values") ? axes.operands[0] : whole(index_rank)};
  return axes;
}

/// A sum can be cut anywhere, and other reductions along the dimensions that they keep. Where that
/// would leave no rows, as in `x.max()` or `x.mean((1, 2))`, the op must first be rewritten.
std::optional<Axes> reduction(const Op& op) {
  const auto named = named_dimensions(op);
  if (!named) {
    return std::nullopt;
  }
  const std::string& name = op.call().handle.schema().name();
  const bool is_sum = name == "aten::sum" || name == "aten::count_nonzero";
  const auto count = std::ranges::count(*named, true);
  const bool reduces_rows =
      name == "aten::mean" ? count > 1 || !named->back() : count > 1 && count == std::ssize(*named);
  AxisMap result = all_but(*named);
  const bool has_no_rows = reduces_rows || !has_argument(op, "dim");
  const AxisMap operand = is_sum || has_no_rows ? identity(named->size()) : result;
  if (!has_argument(op, "keepdim") || !argument_named(op, "keepdim").toBool()) {
    result.erase(std::ranges::remove(result, kNone).begin(), result.end());
  }
  return Axes{.sizes = sizes_of(op, 0),
              .operands = {operand},
              .results = for_all_results(op, result),
              .adds_up = is_sum || !has_no_rows};
}

std::optional<Axes> layer_norm(const Op& op) {
  const std::size_t normalized = argument_named(op, "normalized_shape").toListRef().size();
  AxisMap rows = identity(sizes_of(op, 0).size());
  if (normalized > rows.size()) {
    return std::nullopt;
  }
  std::fill(rows.end() - normalized, rows.end(), kNone);
  Axes axes{.sizes = sizes_of(op, 0), .results = for_all_results(op, rows)};
  for (const Operand& operand : op.operands) {
    const std::string& name = argument_name(op, operand);
    axes.operands.push_back(name == "weight" || name == "bias" ? whole(normalized) : rows);
  }
  if (op.name().ends_with("backward")) {
    std::fill(axes.results.begin() + 1, axes.results.end(), whole(normalized));
  }
  return axes;
}

/// The classes are the second of two dimensions, or of four.
std::optional<Axes> negative_log_likelihood(const Op& op) {
  const bool is_backward = op.name().ends_with("backward");
  const bool is_by_row = op.name() == "refleet::cross_entropy" ||
                         argument_named(op, "reduction").toInt() == at::Reduction::None;
  const bool is_2d = op.name().starts_with("aten::nll_loss2d");
  const AxisMap scores = is_2d ? AxisMap{0, kNone, 2, 3} : AxisMap{0, kNone};
  const AxisMap rows = is_2d ? AxisMap{0, 2, 3} : AxisMap{0};
  if (op.operands.size() < (is_backward ? 4 : 2) ||
      sizes_of(op, is_backward ? 1 : 0).size() != scores.size()) {
    return std::nullopt;
  }
  Axes axes{.sizes = sizes_of(op, is_backward ? 1 : 0),
            .adds_up = is_backward || is_by_row,
            .reads_indices = true};
  for (const Operand& operand : op.operands) {
    const std::string& name = argument_name(op, operand);
    const bool has_rows = name == "target" || (name == "grad_output" && is_by_row);
    axes.operands.push_back(name == "self" ? scores
                            : has_rows     ? rows
                                           : whole(operand.ref.meta.sizes.size()));
  }
  axes.results =
      is_backward ? std::vector{scores} : std::vector{is_by_row ? rows : whole(0), whole(0)};
  axes.results.resize(op.call().handle.schema().returns().size());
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
    // The elementwise ops that ATen does not tag as such.
    add(pointwise, {"_to_copy", "clone", "copy_", "zero_", "fill_.Scalar", "fill_.Tensor"});
    add(pointwise, {"zeros_like", "ones_like", "full_like", "empty_like"});
    add(pointwise,
        {"masked_fill.Scalar", "masked_fill_.Scalar", "masked_fill.Tensor", "masked_fill_.Tensor"});
    add(pointwise,
        {"gelu", "gelu_backward", "silu", "silu_backward", "softplus_backward", "hardtanh_backward",
         "leaky_relu_backward", "elu_backward", "mish_backward", "native_dropout_backward"});
    add(elementwise_loss, {"mse_loss", "mse_loss_backward", "smooth_l1_loss",
                           "smooth_l1_loss_backward", "huber_loss", "huber_loss_backward",
                           "soft_margin_loss", "soft_margin_loss_backward", "binary_cross_entropy",
                           "binary_cross_entropy_backward", "binary_cross_entropy_with_logits"});
    add(log_sigmoid, {"log_sigmoid_forward", "log_sigmoid_backward"});
    add(factory, {"zeros", "ones", "full", "empty.memory_format", "empty_strided", "new_zeros",
                  "new_ones", "new_full", "new_empty", "new_empty_strided"});
    add(identity_matrix, {"eye", "eye.m"});
    add(product, {"mm", "mm.dtype", "addmm", "bmm", "baddbmm"});
    add(along_dim, {"_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data",
                    "_log_softmax_backward_data"});
    add(along_dim, {"topk", "sort", "sort.stable", "cumsum", "logcumsumexp", "flip"});
    add(along_dim, {"gather", "scatter.src", "scatter_.src", "scatter.value", "scatter_.value",
                    "scatter_add", "scatter_add_"});
    add(along_dim, {"index_select", "index_add", "index_add_", "index_fill.int_Scalar",
                    "index_fill_.int_Scalar"});
    add(joining, {"cat", "stack", "slice_backward", "select_backward"});
    add(indexing, {"index.Tensor", "index_put", "index_put_", "_index_put_impl_"});
    add(reduction, {"sum", "sum.dim_IntList", "count_nonzero.dim_IntList", "mean", "mean.dim",
                    "logsumexp", "linalg_vector_norm", "std.correction", "var.correction"});
    add(reduction, {"amax", "amin", "max", "min", "max.dim", "min.dim", "argmax", "argmin"});
    add(reduction, {"any", "any.dim", "any.dims", "all", "all.dim", "all.dims", "_is_all_true",
                    "_is_any_true"});
    add(layer_norm, {"native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm",
                     "_fused_rms_norm_backward"});
    add(negative_log_likelihood,
        {"nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"});
    return table;
  }();
  constexpr std::string_view kPrefix = "aten::";
  if (op.name().starts_with("refleet::cross_entropy")) {
    return negative_log_likelihood;
  }
  if (!op.name().starts_with(kPrefix)) {
    return op.name() == "refleet::index_tile" || op.name() == "refleet::index_add_tile"
               ? indexing_by_tile
               : nullptr;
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

/// A sparse tensor has no strides to cut, and a sample does not show that memory is page-locked.
bool makes_unusual_tensor(const Op& op) {
  const auto is_set = [&](std::string_view name, const c10::IValue& usual) {
    return has_argument(op, name) && !argument_named(op, name).isNone() &&
           argument_named(op, name) != usual;
  };
  return is_set("layout", c10::kStrided) || is_set("pin_memory", false);
}

/// A capture asks before ATen has checked the shapes, and a piece could hide that they are wrong.
bool fits_operands(const Axes& axes, const Op& op) {
  return std::ranges::equal(axes.operands, op.operands,
                            [&](const AxisMap& map, const Operand& operand) {
                              return has_sizes(axes, map, operand.ref.meta.sizes);
                            });
}

}  // namespace

std::optional<Axes> axes_of(const Op& op) {
  const Rule rule = op.is_call() && !op.guard && !op.rng() ? rule_for(op) : nullptr;
  if (rule == nullptr) {
    return std::nullopt;
  }
  const auto is_empty = [&](const Operand& operand) {
    return operand.ref.meta.numel() == 0 && argument_name(op, operand) != "buffer";
  };
  const auto is_scalar = [](const Operand& operand) { return operand.ref.meta.sizes.empty(); };
  // A tensor that stands for zeros is a literal, which cannot be cut.
  bool has_shaped_literal = false;
  for_each_tensor(
      op.call().arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
        has_shaped_literal = has_shaped_literal || (tensor.defined() && tensor.dim() > 0);
      });
  const bool needs_operands = rule != factory && rule != identity_matrix;
  if (has_shaped_literal || (needs_operands && std::ranges::all_of(op.operands, is_scalar)) ||
      std::ranges::any_of(op.operands, is_empty) || !writes_only_first_operand(op) ||
      makes_unusual_tensor(op)) {
    return std::nullopt;
  }
  const std::optional<Axes> axes = rule(op);
  const bool has_elements = axes && !axes->sizes.empty() && std::ranges::min(axes->sizes) > 0;
  return has_elements && fits_operands(*axes, op) ? axes : std::nullopt;
}

bool is_elementwise_loss(const Op& op) {
  return op.is_call() && rule_for(op) == elementwise_loss;
}

std::int64_t Axes::result_numel(const c10::DimVector& lengths) const {
  std::int64_t numel = joined_length;
  for (const int axis : results[0]) {
    numel *= axis == kNone ? 1 : lengths[axis];
  }
  return numel;
}

}  // namespace refleet::detail
