#include <ATen/core/Reduction.h>

#include <string_view>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

bool reads_wide_value(const Program& program, const Op& op, std::int64_t large_bytes) {
  return op.operands[0].ref.value != kNone && c10::isFloatingType(op.results[0].meta.dtype) &&
         program.values[op.operands[0].ref.value].bytes > large_bytes;
}

/// Appends the ops that take the place of one, each with a scalar result.
class Scalars {
 public:
  Scalars(Program& program, const Op& replaced, std::vector<Op>& ops)
      : program_(program), replaced_(replaced), ops_(ops) {}

  /// In half precision the sum itself could overflow.
  [[nodiscard]] c10::ScalarType dtype() const {
    return c10::promoteTypes(replaced_.results[0].meta.dtype, at::kFloat);
  }

  TensorRef append(std::string_view name, const std::vector<NewArgument>& arguments) {
    return add_result(program_, ops_.emplace_back(make_op(program_, replaced_, name, arguments)),
                      contiguous_meta(dtype(), {}), replaced_.operands[0].device);
  }

  /// Gives the latest result to the readers of `existing`, and returns it.
  TensorRef hand_over(const TensorRef& existing) {
    TensorRef latest = ops_.back().results[0];
    if (existing.meta.dtype == dtype()) {
      latest = existing;
    } else {
      append("aten::_to_copy", {latest, existing.meta.dtype});
    }
    take_over(ops_.back(), existing);
    return latest;
  }

 private:
  Program& program_;
  const Op& replaced_;
  std::vector<Op>& ops_;
};

void open_mean(Program& program, const Op& mean, std::vector<Op>& ops) {
  const TensorRef& operand = mean.operands[0].ref;
  Scalars scalars(program, mean, ops);
  const TensorRef total = scalars.append("aten::sum", {operand, scalars.dtype()});
  ops.back().cost.seconds = mean.cost.seconds;
  scalars.append("aten::div.Scalar", {total, operand.meta.numel()});
  scalars.hand_over(mean.results[0]);
}

void open_likelihood(Program& program, const Op& loss, std::vector<Op>& ops) {
  constexpr int kReduction = 3;
  const TensorMeta& input = loss.operands[0].ref.meta;
  const c10::Device device = loss.operands[0].device;
  Scalars scalars(program, loss, ops);
  scalars.append("refleet::total_weight", {argument_of(loss, 1), argument_of(loss, 2),
                                           loss.call().arguments[4], scalars.dtype()});
  const TensorRef total_weight = scalars.hand_over(loss.results[1]);
  Op& by_row = ops.emplace_back(loss);
  by_row.call().arguments[kReduction] = static_cast<std::int64_t>(at::Reduction::None);
  by_row.made.clear();
  by_row.results.clear();
  const TensorRef rows =
      add_result(program, by_row, contiguous_meta(input.dtype, {input.sizes[0]}), device);
  add_result(program, by_row, loss.results[1].meta, device);
  const TensorRef sum = scalars.append("aten::sum", {rows, scalars.dtype()});
  if (loss.call().arguments[kReduction].toInt() == at::Reduction::Mean) {
    scalars.append("aten::div.Tensor", {sum, total_weight});
  }
  scalars.hand_over(loss.results[0]);
}

}  // namespace

void split_means(Program& program, std::int64_t large_bytes) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (op.name() == "aten::mean" && reads_wide_value(program, op, large_bytes)) {
      open_mean(program, op, ops);
    } else {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

void split_nll_losses(Program& program, std::int64_t large_bytes) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (op.name() == "aten::nll_loss_forward" && reads_wide_value(program, op, large_bytes) &&
        op.operands[0].ref.meta.sizes.size() == 2 &&
        op.call().arguments[3].toInt() != at::Reduction::None) {
      open_likelihood(program, op, ops);
    } else {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
