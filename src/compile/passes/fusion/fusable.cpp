#include "compile/passes/fusion/fusable.h"

#include <algorithm>

#include "backend/backend.h"
#include "compile/passes/fusion/op_formulas.h"
#include "compile/passes/fusion/rounding_probe.h"

namespace refleet::detail {
namespace {

/// Below this, starting the interpreter costs more than it saves.
constexpr std::int64_t kFewestInterpretedElements = 4096;

bool can_interpret(const FusedExpr& expr) {
  const auto is_known = [](const FusedExpr::Node& node) {
    return node.op <= ScalarOp::kMultiplyAdd && node.op != ScalarOp::kColumn &&
           node.op != ScalarOp::kInside;
  };
  return expr.numel() >= kFewestInterpretedElements && std::ranges::all_of(expr.nodes, is_known);
}

/// ATen rounds such an operand first, or does not, depending on the op and the device.
bool narrows_an_operand(const Op& op) {
  const c10::ScalarType dtype = op.results[0].meta.dtype;
  return std::ranges::any_of(op.operands, [&](const Operand& operand) {
    const c10::ScalarType own = operand.ref.meta.dtype;
    return c10::isFloatingType(own) && c10::promoteTypes(own, dtype) != dtype;
  });
}

/// A sum whose terms are all 0 but one is the same in any order.
bool sums_one_term(const Program& program, const Op& op) {
  const Op* producer = producer_of(program, op.operands[0].ref.value);
  return op.name() == "refleet::pack_bits" ||
         (op.name() == "aten::_log_softmax_backward_data" && producer != nullptr &&
          producer->name() == "aten::nll_loss_backward" &&
          producer->results[0] == op.operands[0].ref);
}

bool makes_all_that_is_used(const Program& program, const Uses& uses, const Op& op,
                            const BoundExpr& formula) {
  const auto is_made = [&](const TensorRef& result) {
    return std::ranges::count(formula.outputs, result.value) > 0
               ? is_whole_intermediate(program, result) &&
                     program.values[result.value].device == program.device
               : result.value == kNone ||
                     (uses.readers[result.value].empty() && !uses.lasts[result.value]);
  };
  return std::ranges::all_of(op.results, is_made);
}

}  // namespace

std::optional<BoundExpr> Fusable::formula_of(const Program& program, const Uses& uses,
                                             const Op& op) const {
  if (std::optional<BoundExpr> known = BoundExpr::of_kernel(op)) {
    return known;
  }
  const auto is_on_device = [&](const Operand& operand) {
    return operand.device == program.device;
  };
  if (!is_pure(op) || excluded.contains(op.made[0]) ||
      !std::ranges::all_of(op.operands, is_on_device)) {
    return std::nullopt;
  }
  std::optional<BoundExpr> formula = write_formula(op, exact);
  if (!formula || !makes_all_that_is_used(program, uses, op, *formula) ||
      !(supports(program.device, Feature::kGeneratedKernels) || can_interpret(formula->expr)) ||
      (exact && formula->expr.reduces() && !sums_one_term(program, op))) {
    return std::nullopt;
  }
  if (!exact || has_one_rounding(op)) {
    return formula;
  }
  const std::optional<Rounding> rounding =
      narrows_an_operand(op) ? std::nullopt : probe_rounding(op, program.device);
  if (!rounding) {
    notes.inexact_ops.insert(op.name());
    return std::nullopt;
  }
  return write_formula(op, exact, *rounding);
}

}  // namespace refleet::detail
