#include "compile/passes/fusion/bound_expr.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "backend/backend.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// The index of `item`, which is appended unless an item with the same key is there.
template <typename Item, typename Key = std::identity>
int find_or_append(std::vector<Item>& items, const Item& item, Key key = {}) {
  const auto index = std::ranges::find(items, key(item), key) - items.begin();
  if (index == std::ssize(items)) {
    items.push_back(item);
  }
  return static_cast<int>(index);
}

bool is_empty(const FusedExpr::Range& range) {
  return range.first >= range.end;
}

}  // namespace

std::optional<BoundExpr> BoundExpr::of_kernel(const Op& op) {
  if (fused_kernel_of(op) == nullptr) {
    return std::nullopt;
  }
  BoundExpr bound{.expr = fused_kernel_of(op)->expr(), .outputs = op.made};
  for (const Operand& operand : op.operands) {
    bound.inputs.push_back({.value = operand.ref.value, .offset = operand.ref.meta.offset});
  }
  return bound;
}

Op BoundExpr::to_kernel(const Program& program, const Op& like) const {
  std::vector<TensorRef> refs;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const FusedExpr::Load& load = expr.loads[index];
    const auto [value, offset] = inputs[index];
    const auto numel =
        program.values[value].bytes / static_cast<std::int64_t>(c10::elementSize(load.dtype));
    refs.push_back(
        {.value = value,
         .meta = load.is_mask() ? contiguous_meta(load.dtype, {numel}) : expr.meta_of(load)});
    refs.back().meta.offset = offset;
  }
  const c10::Device device = program.values[outputs[0]].device;
  Op op = make_op(program, like, "refleet::fused",
                  {refs, c10::IValue::make_capsule(backend_for(device).kernel_for(expr, device))});
  op.cost.seconds = like.cost.seconds;
  op.made = outputs;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    op.results.push_back({.value = outputs[index], .meta = expr.results[index].meta});
  }
  return op;
}

bool BoundExpr::reads(ValueId value) const {
  return std::ranges::count(inputs, value, &Input::value) > 0;
}

bool BoundExpr::needs_rows() const {
  return expr.is_by_row() ||
         std::ranges::count(expr.nodes, ScalarOp::kColumn, &FusedExpr::Node::op) > 0;
}

int ExprBuilder::add_node(const FusedExpr::Node& node) {
  return find_or_append(bound_.expr.nodes, node);
}

int ExprBuilder::constant(float number) {
  // Comparing bits tells 0 from -0.
  const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(x); };
  return add_node(
      {.op = ScalarOp::kConstant, .index = find_or_append(bound_.expr.constants, number, bits)});
}

int ExprBuilder::inside(const FusedExpr::Range& range) {
  if (is_empty(range) || is_whole(range)) {
    return constant(is_empty(range) ? 0 : 1);
  }
  return add_node({.op = ScalarOp::kInside, .index = find_or_append(bound_.expr.ranges, range)});
}

int ExprBuilder::load(BoundExpr::Input input, c10::ScalarType dtype, c10::IntArrayRef strides,
                      const Ranges& ranges) {
  if (std::ranges::any_of(ranges, is_empty)) {
    return constant(0);
  }
  FusedExpr& expr = bound_.expr;
  FusedExpr::Load load{.dtype = dtype, .strides = c10::DimVector(strides)};
  for (const FusedExpr::Range& range : ranges) {
    if (!is_whole(range)) {
      load.ranges.push_back(find_or_append(expr.ranges, range));
    }
  }
  int index = 0;
  while (index < std::ssize(expr.loads) &&
         (expr.loads[index] != load || bound_.inputs[index] != input)) {
    ++index;
  }
  if (index == std::ssize(expr.loads)) {
    expr.loads.push_back(std::move(load));
    bound_.inputs.push_back(input);
  }
  return add_node({.op = ScalarOp::kLoad, .dtype = dtype, .index = index});
}

int ExprBuilder::apply(ScalarOp op, c10::ScalarType dtype, c10::ArrayRef<int> operands) {
  if (op == ScalarOp::kCopy &&
      (dtype == c10::kFloat || dtype == bound_.expr.nodes[operands[0]].dtype)) {
    return operands[0];
  }
  return add_node({.op = op, .dtype = dtype, .operands = {operands.begin(), operands.end()}});
}

int ExprBuilder::rounded(int node, c10::ScalarType dtype) {
  const FusedExpr::Node known = bound_.expr.nodes[node];
  const bool is_elementwise = !known.operands.empty() && !is_reduction(known.op);
  return is_elementwise && known.dtype == c10::kFloat && c10::isFloatingType(dtype)
             ? apply(known.op, dtype, known.operands)
             : apply(ScalarOp::kCopy, dtype, {node});
}

void ExprBuilder::add_result(int node, const TensorRef& ref, bool is_per_row) {
  // The interpreter can store only a node that it has computed, so a load or constant is copied.
  if (bound_.expr.nodes[node].operands.empty()) {
    node = add_node({.op = ScalarOp::kCopy, .dtype = ref.meta.dtype, .operands = {node}});
  }
  bound_.expr.results.push_back({.node = node, .meta = ref.meta, .is_per_row = is_per_row});
  bound_.outputs.push_back(ref.value);
}

}  // namespace refleet::detail
