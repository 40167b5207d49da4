#include "compile/passes/fusion/formula.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/backend.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

template <typename Item>
int index_after_adding(std::vector<Item>& items, const Item& item) {
  const auto index = std::ranges::find(items, item) - items.begin();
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
  BoundExpr formula{.expr = fused_kernel_of(op)->expr(), .outputs = op.made};
  for (const Operand& operand : op.operands) {
    formula.inputs.push_back({.value = operand.ref.value, .offset = operand.ref.meta.offset});
  }
  return formula;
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

ExprBuilder::ExprBuilder(c10::IntArrayRef sizes, bool exact)
    : formula_{.expr = {.sizes = c10::DimVector(sizes), .exact = exact}} {}

int ExprBuilder::add(const FusedExpr::Node& node) {
  return index_after_adding(formula_.expr.nodes, node);
}

bool ExprBuilder::is_whole(const FusedExpr::Range& range) const {
  return range.first == 0 && range.end == sizes()[range.axis];
}

int ExprBuilder::constant(float number) {
  std::vector<float>& constants = formula_.expr.constants;
  // By its bits, to tell 0 from -0.
  const auto bits = [](float x) { return std::bit_cast<std::uint32_t>(x); };
  const auto index = std::ranges::find(constants, bits(number), bits) - constants.begin();
  if (index == std::ssize(constants)) {
    constants.push_back(number);
  }
  return add({.op = ScalarOp::kConstant, .index = static_cast<int>(index)});
}

int ExprBuilder::inside(const FusedExpr::Range& range) {
  if (is_empty(range) || is_whole(range)) {
    return constant(is_empty(range) ? 0 : 1);
  }
  return add({.op = ScalarOp::kInside, .index = index_after_adding(formula_.expr.ranges, range)});
}

int ExprBuilder::load(BoundExpr::Input input, c10::ScalarType dtype, c10::IntArrayRef strides,
                      const Ranges& ranges) {
  if (std::ranges::any_of(ranges, is_empty)) {
    return constant(0);
  }
  FusedExpr& expr = formula_.expr;
  FusedExpr::Load load{.dtype = dtype, .strides = c10::DimVector(strides)};
  for (const FusedExpr::Range& range : ranges) {
    if (!is_whole(range)) {
      load.ranges.push_back(index_after_adding(expr.ranges, range));
    }
  }
  int index = 0;
  while (index < std::ssize(expr.loads) &&
         (expr.loads[index] != load || formula_.inputs[index] != input)) {
    ++index;
  }
  if (index == std::ssize(expr.loads)) {
    expr.loads.push_back(std::move(load));
    formula_.inputs.push_back(input);
  }
  return add({.op = ScalarOp::kLoad, .dtype = dtype, .index = index});
}

int ExprBuilder::apply(ScalarOp op, c10::ScalarType dtype, c10::ArrayRef<int> operands) {
  if (op == ScalarOp::kCopy &&
      (dtype == c10::kFloat || dtype == formula_.expr.nodes[operands[0]].dtype)) {
    return operands[0];
  }
  return add({.op = op, .dtype = dtype, .operands = {operands.begin(), operands.end()}});
}

int ExprBuilder::rounded(int node, c10::ScalarType dtype) {
  const FusedExpr::Node known = formula_.expr.nodes[node];
  const bool is_step = !known.operands.empty() && !is_reduction(known.op);
  return is_step && known.dtype == c10::kFloat && c10::isFloatingType(dtype)
             ? apply(known.op, dtype, known.operands)
             : apply(ScalarOp::kCopy, dtype, {node});
}

void ExprBuilder::add_result(int node, const TensorRef& ref, bool is_per_row) {
  // The interpreter stores only what it has computed.
  if (formula_.expr.nodes[node].operands.empty()) {
    node = add({.op = ScalarOp::kCopy, .dtype = ref.meta.dtype, .operands = {node}});
  }
  formula_.expr.results.push_back({.node = node, .meta = ref.meta, .is_per_row = is_per_row});
  formula_.outputs.push_back(ref.value);
}

}  // namespace refleet::detail
