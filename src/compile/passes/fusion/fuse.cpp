#include <algorithm>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/fusion/chains.h"
#include "compile/passes/fusion/merging.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// Returns whether it is ready, and else notes why not.
bool prepare(FusedKernel& kernel, FusionNotes& notes) {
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
         prepare(*backend.kernel_for(copy.finish().expr, device), notes);
}

/// Our kernel would give 0 for a class that does not exist, where ATen's raises an error.
void check_classes(Program& program, const Program& unfused) {
  std::vector<const Op*> losses;
  for (const Op& op : unfused.ops) {
    const Op* now = op.name() == "aten::nll_loss_forward" ? producer_of(program, op.made[0]) : &op;
    if (now == nullptr || now->name() != op.name()) {
      losses.push_back(&op);
    }
  }
  std::vector<Op> ops;
  for (Op& op : program.ops) {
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
    ops.push_back(std::move(op));
  }
  program.set_ops(std::move(ops));
}

}  // namespace

void fuse(Program& program, bool exact, FusionNotes& notes) {
  if (!can_build_kernels(program.device, notes)) {
    return;
  }
  Fusable fusable{.exact = exact, .notes = notes};
  // A kernel that fails loses its last ops, until what is left of it works.
  for (bool has_failed = true; has_failed;) {
    Program fused = program;
    fuse_chains(fused, fusable);
    if (supports(program.device, Feature::kGeneratedKernels)) {
      merge_kernels(fused, fusable);
    }
    has_failed = false;
    for (const Op& op : fused.ops) {
      if (FusedKernel* kernel = fused_kernel_of(op);
          kernel != nullptr && !prepare(*kernel, notes)) {
        fusable.excluded.insert(op.made.begin(), op.made.end());
        has_failed = true;
      }
    }
    if (!has_failed) {
      check_classes(fused, program);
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
