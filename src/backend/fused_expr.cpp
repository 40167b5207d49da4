#include "backend/fused_expr.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <array>
#include <bit>

namespace refleet::detail {

std::string_view name_of(ScalarOp op) {
  // clang-format off
  static constexpr auto kNames = std::to_array<std::string_view>({
      "load", "mask", "constant", "column", "inside", "copy", "neg", "relu", "add", "sub", "mul",
      "div", "gate", "fma", "eq", "select", "bit", "exp", "log", "sqrt", "rsqrt", "sin", "cos",
      "tanh", "erf", "sigmoid", "silu", "gelu", "gelu_tanh", "silu_backward", "gelu_backward",
      "gelu_tanh_backward", "sum", "max"});
  // clang-format on
  static_assert(kNames.size() == static_cast<std::size_t>(ScalarOp::kMax) + 1);
  return kNames.at(static_cast<std::size_t>(op));
}

bool FusedExpr::is_by_row() const {
  return reduces() || std::ranges::any_of(results, &Result::is_per_row);
}

bool FusedExpr::reads_in_order(const Load& load) const {
  return load.ranges.empty() && load.strides == c10::contiguous_strides(sizes);
}

TensorMeta FusedExpr::meta_of(const Load& load) const {
  TensorMeta meta{.dtype = load.dtype, .sizes = sizes, .strides = load.strides};
  for (const int index : load.ranges) {
    meta.sizes[ranges[index].axis] = ranges[index].end - ranges[index].first;
  }
  return meta;
}

std::string FusedExpr::summary() const {
  std::string text;
  for (const Node& node : nodes) {
    if (node.op >= ScalarOp::kCopy) {
      const bool is_cast =
          node.op == ScalarOp::kCopy && nodes[node.operands[0]].dtype != node.dtype;
      text += text.empty() ? "" : " ";
      text += is_cast ? "cast" : name_of(node.op);
    }
  }
  return "<" + text + ">";
}

std::string FusedExpr::key() const {
  std::string text;
  const auto add = [&](c10::IntArrayRef numbers) {
    for (const std::int64_t number : numbers) {
      text += std::to_string(number) + ' ';
    }
    text += ';';
  };
  add(sizes);
  for (const auto& [op, dtype, operands, index] : nodes) {
    add({static_cast<int>(op), static_cast<int>(dtype), index});
    add(c10::DimVector(operands.begin(), operands.end()));
  }
  text += 'l';
  for (const Load& load : loads) {
    add({static_cast<int>(load.dtype), load.mask_first});
    add(load.strides);
    add(c10::DimVector(load.ranges.begin(), load.ranges.end()));
  }
  text += 'r';
  for (const auto& [axis, first, end] : ranges) {
    add({axis, first, end});
  }
  for (const float constant : constants) {
    add({std::bit_cast<std::int32_t>(constant)});
  }
  text += exact ? 'e' : 'i';
  for (const auto& [node, meta, is_per_row] : results) {
    add({node, static_cast<int>(meta.dtype), is_per_row ? 1 : 0});
    add(meta.sizes);
    add(meta.strides);
  }
  return text;
}

}  // namespace refleet::detail
