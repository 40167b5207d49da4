// The fusion pass: decides which ops may be fused, runs both stages and builds the kernels.
#include <algorithm>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/fusion/fusion.h"
#include "compile/passes/fusion/lowering.h"

namespace refleet::detail {
namespace {

/// Below this, starting the interpreter costs more than it saves.
constexpr std::int64_t kMinInterpretedElements = 4096;

bool can_interpret(const FusedExpr& expr) {
  const auto is_known = [](const FusedExpr::Node& node) {
    return node.op <= ScalarOp::kMultiplyAdd && node.op != ScalarOp::kColumn &&
           node.op != ScalarOp::kInside;
  };
  return expr.numel() >= kMinInterpretedElements && std::ranges::all_of(expr.nodes, is_known);
}

/// Whether an operand is more precise than the result. ATen may or may not round that operand
/// first, depending on the op and the device.
bool narrows_an_operand(const Op& op) {
  const c10::ScalarType dtype = op.results[0].meta.dtype;
  return std::ranges::any_of(op.operands, [&](const Operand& operand) {
    const c10::ScalarType own = operand.ref.meta.dtype;
    return c10::isFloatingType(own) && c10::promoteTypes(own, dtype) != dtype;
  });
}

/// Whether the op's sum is exact in any order: it adds distinct bits, or only one non-zero number.
bool sum_is_exact(const Program& program, const Op& op) {
  const Op* producer = producer_of(program, op.operands[0].ref.value);
  return op.name() == "refleet::pack_bits" ||
         (op.name() == "aten::_log_softmax_backward_data" && producer != nullptr &&
          producer->name() == "aten::nll_loss_backward" &&
          producer->results[0] == op.operands[0].ref);
}

bool makes_all_that_is_used(const Program& program, const Uses& uses, const Op& op,
                            const BoundExpr& bound) {
  const auto is_made = [&](const TensorRef& result) {
    return std::ranges::count(bound.outputs, result.value) > 0
               ? is_whole_intermediate(program, result) &&
                     program.values[result.value].device == program.device
               : result.value == kNone ||
                     (uses.readers[result.value].empty() && !uses.lasts[result.value]);
  };
  return std::ranges::all_of(op.results, is_made);
}

/// Builds the kernel and returns true, or notes why that failed.
bool try_prepare(FusedKernel& kernel, FusionNotes& notes) {
  try {
    kernel.prepare();
    return true;
  } catch (const KernelError& error) {
    notes.failures.insert(error.what());
    return false;
  }
}

bool can_build_kernels(c10::Device device, FusionNotes& notes) {
  ExprBuilder copy({1}, /*exact=*/true);
  copy.add_result(copy.load({}, c10::kFloat, {1}), {.meta = contiguous_meta(c10::kFloat, {1})},
                  /*is_per_row=*/false);
  const Backend& backend = backend_for(device);
  return backend.supports(Feature::kFusion) &&
         try_prepare(*backend.kernel_for(copy.finish().expr, device), notes);
}

/// For a target that is no class, ATen's nll_loss raises an error and a fused one would give 0. So
/// a check goes before each fused loss.
void insert_class_checks(Program& program, const Program& unfused) {
  std::vector<const Op*> losses;
  for (const Op& op : unfused.ops) {
    const Op* now = op.name() == "aten::nll_loss_forward" ? producer_of(program, op.made[0]) : &op;
    if (now == nullptr || now->name() != op.name()) {
      losses.push_back(&op);
    }
  }
  replace_ops(program, [&](const Op& op, std::vector<Op>& ops) {
    std::erase_if(losses, [&](const Op* loss) {
      const TensorRef& target = loss->operands[1].ref;
      if (fused_kernel_of(op) == nullptr || !BoundExpr::of_kernel(op).value().reads(target.value)) {
        return false;
      }
      ops.push_back(make_op(
          program, op, "refleet::check_classes",
          {target, loss->operands[0].ref.meta.sizes[1], argument_named(*loss, "ignore_index")}));
      return true;
    });
    return false;
  });
}

}  // namespace

std::optional<BoundExpr> FusionPolicy::lower(const Program& program, const Uses& uses,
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
  std::optional<BoundExpr> bound = lower_op(op, exact);
  if (!bound || !makes_all_that_is_used(program, uses, op, *bound) ||
      !(supports(program.device, Feature::kGeneratedKernels) || can_interpret(bound->expr)) ||
      (exact && bound->expr.reduces() && !sum_is_exact(program, op))) {
    return std::nullopt;
  }
  if (!exact || has_one_rounding(op)) {
    return bound;
  }
  const std::optional<Rounding> rounding =
      narrows_an_operand(op) ? std::nullopt : find_rounding(op, program.device);
  if (!rounding) {
    notes.inexact_ops.insert(op.name());
    return std::nullopt;
  }
  return lower_op(op, exact, *rounding);
}

void fuse(Program& program, bool exact, FusionNotes& notes) {
  if (!can_build_kernels(program.device, notes)) {
    return;
  }
  FusionPolicy policy{.exact = exact, .notes = notes};
  // When a kernel fails to build, exclude the ops that make its results and start again.
  for (bool has_failed = true; has_failed;) {
    Program fused = program;
    fuse_producers(fused, policy);
    if (supports(program.device, Feature::kGeneratedKernels)) {
      fuse_multi_output(fused, policy);
    }
    has_failed = false;
    for (const Op& op : fused.ops) {
      if (FusedKernel* kernel = fused_kernel_of(op);
          kernel != nullptr && !try_prepare(*kernel, notes)) {
        policy.excluded.insert(op.made.begin(), op.made.end());
        has_failed = true;
      }
    }
    if (!has_failed) {
      insert_class_checks(fused, program);
      program = std::move(fused);
    }
  }
}

void fuse_safe_softmax(Program& program) {
  for (Op& op : program.ops) {
    if (op.name() != "aten::_safe_softmax" || !op.call().arguments[2].isNone() ||
        op.call().mode.autocast) {
      continue;
    }
    const Operand& input = op.operands[0];
    const c10::DimVector& sizes = input.ref.meta.sizes;
    const std::int64_t dim = op.call().arguments[1].toInt();
    if (supports(input.device, Feature::kHandWrittenOps) && !sizes.empty() &&
        (dim == -1 || dim == std::ssize(sizes) - 1) &&
        same_layout(input.ref.meta, contiguous_meta(at::kFloat, sizes))) {
      Op fused = make_op(program, op, "refleet::safe_softmax", {input.ref, dim});
      fused.cost.seconds = op.cost.seconds;
      take_over(fused, op.results[0]);
      op = std::move(fused);
    }
  }
}

}  // namespace refleet::detail
