#include "passes/open_reductions.h"

#include <ATen/core/Reduction.h>

#include <utility>
#include <vector>

#include "program/editing.h"

namespace refleet::detail {
namespace {

/// In half precision the sum itself could overflow.
bool reads_wide_value(const Program& program, const Op& op, std::int64_t wide_bytes) {
  if (op.operands.empty() || op.results.empty() || op.operands[0].ref.value == kNone) {
    return false;
  }
  const c10::ScalarType dtype = op.results[0].geometry.dtype;
  return (dtype == at::kFloat || dtype == at::kDouble) &&
         program.values[op.operands[0].ref.value].bytes > wide_bytes;
}

void open_mean(Program& program, const Op& mean, std::vector<Op>& ops) {
  const TensorRef& operand = mean.operands[0].ref;
  Op sum = make_op(program, mean, "aten::sum", {operand, mean.arguments[1]});
  sum.seconds = mean.seconds;
  const TensorRef total =
      add_result(program, sum, mean.results[0].geometry, mean.operands[0].device);
  Op divide = make_op(program, mean, "aten::div.Scalar", {total, operand.geometry.numel()});
  take_over(divide, mean.results[0]);
  ops.insert(ops.end(), {std::move(sum), std::move(divide)});
}

void open_likelihood(Program& program, const Op& loss, std::vector<Op>& ops) {
  constexpr int kReduction = 3;
  const Geometry& input = loss.operands[0].ref.geometry;
  const c10::Device device = loss.operands[0].device;
  const TensorRef& total_weight = loss.results[1];
  Op count = make_op(program, loss, "refleet::total_weight",
                     {argument_of(loss, 1), argument_of(loss, 2), loss.arguments[4], input.dtype});
  take_over(count, total_weight);
  Op by_row = loss;
  by_row.arguments[kReduction] = static_cast<std::int64_t>(at::Reduction::None);
  by_row.made.clear();
  by_row.results.clear();
  const TensorRef rows =
      add_result(program, by_row, contiguous_geometry(input.dtype, {input.sizes[0]}), device);
  add_result(program, by_row, total_weight.geometry, device);
  Op last = make_op(program, loss, "aten::sum", {rows});
  ops.insert(ops.end(), {std::move(count), std::move(by_row)});
  if (loss.arguments[kReduction].toInt() == at::Reduction::Mean) {
    const TensorRef sum = add_result(program, last, total_weight.geometry, device);
    ops.push_back(
        std::exchange(last, make_op(program, loss, "aten::div.Tensor", {sum, total_weight})));
  }
  take_over(last, loss.results[0]);
  ops.push_back(std::move(last));
}

}  // namespace

void open_reductions(Program& program, std::int64_t wide_bytes) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    const bool is_wide = reads_wide_value(program, op, wide_bytes);
    if (is_wide && op.name == "aten::mean") {
      open_mean(program, op, ops);
    } else if (is_wide && op.name == "aten::nll_loss_forward" &&
               op.operands[0].ref.geometry.sizes.size() == 2 &&
               op.arguments[3].toInt() != at::Reduction::None) {
      open_likelihood(program, op, ops);
    } else {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
