// Prepares losses for tiling. A mean cannot be added up tile by tile, but a sum can, so mean(x)
// becomes sum(x) / n.
#include <ATen/core/Reduction.h>

#include <string_view>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

bool reads_large_value(const Program& program, const Op& op, std::int64_t large_bytes) {
  return op.operands[0].ref.value != kNone && c10::isFloatingType(op.results[0].meta.dtype) &&
         program.values[op.operands[0].ref.value].bytes > large_bytes;
}

/// Appends the ops that replace a loss. Each has a scalar result of dtype().
struct LossWriter {
  /// At least float32, since a sum could overflow in half precision.
  [[nodiscard]] c10::ScalarType dtype() const {
    return c10::promoteTypes(replaced.results[0].meta.dtype, at::kFloat);
  }

  TensorRef append(std::string_view name, const std::vector<NewArgument>& arguments) {
    return add_result(program, ops.emplace_back(make_op(program, replaced, name, arguments)),
                      contiguous_meta(dtype(), {}), replaced.operands[0].device);
  }

  /// Makes the latest result take the place of `existing`, with a cast if needed. Returns the
  /// result before that cast.
  TensorRef substitute_for(const TensorRef& existing) {
    TensorRef latest = ops.back().results[0];
    if (existing.meta.dtype == dtype()) {
      latest = existing;
    } else {
      append("aten::_to_copy", {latest, existing.meta.dtype});
    }
    take_over(ops.back(), existing);
    return latest;
  }

  Program& program;
  const Op& replaced;
  std::vector<Op>& ops;
};

}  // namespace

void split_means(Program& program, std::int64_t large_bytes) {
  replace_ops(program, [&](const Op& mean, std::vector<Op>& ops) {
    if (mean.name() != "aten::mean" || !reads_large_value(program, mean, large_bytes)) {
      return false;
    }
    const TensorRef& operand = mean.operands[0].ref;
    LossWriter writer{.program = program, .replaced = mean, .ops = ops};
    const TensorRef total = writer.append("aten::sum", {operand, writer.dtype()});
    ops.back().cost.seconds = mean.cost.seconds;
    writer.append("aten::div.Scalar", {total, operand.meta.numel()});
    writer.substitute_for(mean.results[0]);
    return true;
  });
}

void split_nll_losses(Program& program, std::int64_t large_bytes) {
  constexpr int kReduction = 3;
  replace_ops(program, [&](const Op& loss, std::vector<Op>& ops) {
    if (loss.name() != "aten::nll_loss_forward" || !reads_large_value(program, loss, large_bytes) ||
        loss.operands[0].ref.meta.sizes.size() != 2 ||
        loss.call().arguments[kReduction].toInt() == at::Reduction::None) {
      return false;
    }
    const TensorMeta& input = loss.operands[0].ref.meta;
    const c10::Device device = loss.operands[0].device;
    LossWriter writer{.program = program, .replaced = loss, .ops = ops};
    writer.append("refleet::total_weight", {argument_of(loss, 1), argument_of(loss, 2),
                                            loss.call().arguments[4], writer.dtype()});
    const TensorRef total_weight = writer.substitute_for(loss.results[1]);
    Op& by_row = ops.emplace_back(loss);
    by_row.call().arguments[kReduction] = static_cast<std::int64_t>(at::Reduction::None);
    by_row.made.clear();
    by_row.results.clear();
    const TensorRef rows =
        add_result(program, by_row, contiguous_meta(input.dtype, {input.sizes[0]}), device);
    add_result(program, by_row, loss.results[1].meta, device);
    const TensorRef sum = writer.append("aten::sum", {rows, writer.dtype()});
    if (loss.call().arguments[kReduction].toInt() == at::Reduction::Mean) {
      writer.append("aten::div.Tensor", {sum, total_weight});
    }
    writer.substitute_for(loss.results[0]);
    return true;
  });
}

}  // namespace refleet::detail
