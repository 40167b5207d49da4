// Prepares losses for tiling. A mean cannot be added up tile by tile, but a sum can, so mean(x)
// becomes sum(x) / n.
#include <ATen/core/Reduction.h>
#include <c10/util/accumulate.h>

#include <optional>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "compile/passes/tiling/replacement.h"
#include "ir/axes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

bool reads_large_value(const Program& program, const Op& op, std::int64_t large_bytes) {
  return op.operands[0].ref.value != kNone && c10::isFloatingType(op.results[0].meta.dtype) &&
         program.values[op.operands[0].ref.value].bytes > large_bytes;
}

/// At least float32, since a sum could overflow in half precision.
TensorMeta sum_like(const TensorMeta& result) {
  return contiguous_meta(c10::promoteTypes(result.dtype, at::kFloat), result.sizes);
}

int reduction_argument(const Op& loss) {
  return loss.call().handle.schema().argumentIndexWithName("reduction").value();
}

/// The loss with another reduction, and no results yet.
Op with_reduction(const Op& loss, at::Reduction::Reduction reduction) {
  Op changed = loss;
  changed.call().arguments[reduction_argument(loss)] = static_cast<std::int64_t>(reduction);
  changed.made.clear();
  changed.results.clear();
  return changed;
}

/// With no reduction, nll_loss's backward ignores the total weight. Reading it all the same would
/// make each row's backward wait for the forward of all rows.
bool waits_for_unused_weight(const Program& program, const Op& op, std::int64_t large_bytes) {
  if ((op.name() != "aten::nll_loss_backward" && op.name() != "aten::nll_loss2d_backward") ||
      argument_named(op, "reduction").toInt() != at::Reduction::None ||
      program.values[op.made[0]].bytes <= large_bytes) {
    return false;
  }
  const Op* forward = producer_of(program, op.operands.back().ref.value);
  return forward != nullptr && forward->name().starts_with("aten::nll_loss");
}

}  // namespace

void split_means(Program& program, std::int64_t large_bytes) {
  replace_ops(program, [&](const Op& mean, std::vector<Op>& ops) {
    if ((mean.name() != "aten::mean" && mean.name() != "aten::mean.dim") ||
        !reads_large_value(program, mean, large_bytes)) {
      return false;
    }
    if (const std::optional<Axes> axes = axes_of(mean); !axes || axes->adds_up) {
      return false;
    }
    const TensorRef& operand = mean.operands[0].ref;
    const TensorMeta sum = sum_like(mean.results[0].meta);
    Replacement replacement(program, mean, ops);
    const TensorRef total =
        mean.name() == "aten::mean"
            ? replacement.append(sum, "aten::sum", {operand, sum.dtype})
            : replacement.append(sum, "aten::sum.dim_IntList",
                                 {operand, argument_of(mean, 1), argument_of(mean, 2), sum.dtype});
    ops.back().cost.seconds = mean.cost.seconds;
    replacement.append(sum, "aten::div.Scalar", {total, operand.meta.numel() / sum.numel()});
    replacement.finish(mean.results[0]);
    return true;
  });
}

void split_nll_losses(Program& program, std::int64_t large_bytes) {
  replace_ops(program, [&](const Op& loss, std::vector<Op>& ops) {
    if (waits_for_unused_weight(program, loss, large_bytes)) {
      Op backward = loss;
      TensorRef& total_weight = backward.operands.back().ref;
      total_weight =
          Replacement(program, loss, ops).allocate(total_weight.meta, /*has_zeros=*/true);
      ops.push_back(std::move(backward));
      return true;
    }
    if ((loss.name() != "aten::nll_loss_forward" && loss.name() != "aten::nll_loss2d_forward") ||
        !reads_large_value(program, loss, large_bytes) || !axes_of(loss) ||
        argument_named(loss, "reduction").toInt() == at::Reduction::None) {
      return false;
    }
    const TensorMeta sum = sum_like(loss.results[0].meta);
    Replacement replacement(program, loss, ops);
    replacement.append(
        sum, "refleet::total_weight",
        {argument_of(loss, 1), argument_of(loss, 2), loss.call().arguments[4], sum.dtype});
    const TensorRef total_weight = replacement.finish(loss.results[1]);
    const TensorRef rows = replacement.append(
        contiguous_meta(loss.results[0].meta.dtype, loss.operands[1].ref.meta.sizes),
        with_reduction(loss, at::Reduction::None));
    add_result(program, ops.back(), loss.results[1].meta, loss.operands[0].device);
    const TensorRef total = replacement.append(sum, "aten::sum", {rows, sum.dtype});
    if (argument_named(loss, "reduction").toInt() == at::Reduction::Mean) {
      replacement.append(sum, "aten::div.Tensor", {total, total_weight});
    }
    replacement.finish(loss.results[0]);
    return true;
  });
}

void split_elementwise_losses(Program& program, OpProfiler& profiler) {
  replace_ops(program, [&](const Op& loss, std::vector<Op>& ops) {
    const std::optional<Axes> axes = is_elementwise_loss(loss) ? axes_of(loss) : std::nullopt;
    const bool is_backward = loss.name().ends_with("backward");
    if (!axes || (is_backward && axes->adds_up) ||
        argument_named(loss, "reduction").toInt() == at::Reduction::None) {
      return false;
    }
    const std::int64_t count = c10::multiply_integers(axes->sizes);
    Replacement replacement(program, loss, ops);
    if (is_backward) {
      const TensorRef& gradient = loss.operands[0].ref;
      Op summed = with_reduction(loss, at::Reduction::Sum);
      summed.operands[0].ref =
          replacement.append(contiguous_meta(gradient.meta.dtype, gradient.meta.sizes),
                             "aten::div.Scalar", {gradient, count});
      take_over(ops.emplace_back(std::move(summed)), loss.results[0]);
      return true;
    }
    const TensorMeta sum = sum_like(loss.results[0].meta);
    const TensorRef elements =
        replacement.append(profiler, with_reduction(loss, at::Reduction::None));
    const TensorRef total = replacement.append(sum, "aten::sum", {elements, sum.dtype});
    if (!axes->adds_up) {
      replacement.append(sum, "aten::div.Scalar", {total, count});
    }
    replacement.finish(loss.results[0]);
    // The loss no longer comes in the storage of the elements' losses.
    program.values[loss.results[0].value].bytes = loss.results[0].meta.extent_bytes();
    return true;
  });
}

}  // namespace refleet::detail
