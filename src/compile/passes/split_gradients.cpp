// Splits backward ops that compute the gradients of both an input and weights into one op for each,
// and finds operands whose data those ops then no longer read.
#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kConvolutionBackward = "aten::convolution_backward";
constexpr int kDilation = 6;
constexpr int kTransposed = 7;
constexpr int kGroups = 9;
constexpr int kOutputMask = 10;

/// Some backends return gradients that nobody asked for.
bool makes_both_gradients(const Op& op) {
  if (op.name() != kConvolutionBackward) {
    return false;
  }
  const c10::List<bool> mask = op.call().arguments[kOutputMask].toBoolList();
  return mask[0] && mask[1] && std::ssize(op.made) == (mask[2] ? 3 : 2);
}

/// The op with only the results in `mask`, unless the kernel then gives other results or strides.
std::optional<Op> part_of(const Op& op, std::array<bool, 3> mask, OpProfiler& profiler) {
  Op part = op;
  part.call().arguments[kOutputMask] = mask;
  part.made.clear();
  const OpProfile profile = profiler.profile(part);
  for (std::size_t index = 0; index < mask.size(); ++index) {
    if (!mask.at(index)) {
      part.results[index] = {};
    } else {
      part.made.push_back(part.results[index].value);
    }
    if (profile.results[index].meta != part.results[index].meta) {
      return std::nullopt;
    }
  }
  profiler.measure(part);
  return part;
}

c10::MemoryFormat format_of(const Operand& operand) {
  return make_dataless_tensor(operand.device, operand.ref.meta).suggest_memory_format();
}

/// Whether the operand is dense in its memory format. Otherwise the kernel would copy it first.
bool is_dense_in_format(const Operand& operand) {
  return make_dataless_tensor(operand.device, operand.ref.meta).is_contiguous(format_of(operand));
}

bool ignores_second_operand(const Op& op) {
  if (op.name() == "aten::max_pool2d_with_indices_backward") {
    return op.operands.size() == 3 && is_dense_in_format(op.operands[1]);
  }
  if (op.name() != kConvolutionBackward || op.operands.size() != 3) {
    return false;
  }
  // Grouped, transposed and dilated convolutions take slices of the input, and so need its data.
  const Operand& input = op.operands[1];
  const auto is_one = [](std::int64_t number) { return number == 1; };
  return op.made.size() == 1 && op.results[0].value != kNone &&
         supports(input.device, Feature::kShapeOnlyConvolutionInput) &&
         input.ref.meta.sizes.size() == 4 && op.call().arguments[kGroups].toInt() == 1 &&
         !op.call().arguments[kTransposed].toBool() &&
         std::ranges::all_of(op.call().arguments[kDilation].toIntVector(), is_one) &&
         is_dense_in_format(input) && format_of(input) == format_of(op.operands[2]);
}

}  // namespace

void split_convolutions(Program& program, OpProfiler& profiler) {
  replace_ops(program, [&](const Op& op, std::vector<Op>& ops) {
    if (!makes_both_gradients(op)) {
      return false;
    }
    const std::optional<Op> input = part_of(op, {true, false, false}, profiler);
    const std::optional<Op> weight = part_of(op, {false, true, op.made.size() == 3}, profiler);
    if (input && weight) {
      ops.insert(ops.end(), {*weight, *input});
    }
    return input && weight;
  });
}

void split_layer_norms(Program& program) {
  replace_ops(program, [&](const Op& op, std::vector<Op>& ops) {
    const auto has = [&](std::size_t result) { return op.results[result].value != kNone; };
    if (op.name() != "aten::native_layer_norm_backward" || !has(0) || op.made.size() <= 1) {
      return false;
    }
    Op input = op;
    input.call().arguments.back() = std::array{true, false, false};
    input.results[1] = input.results[2] = {};
    input.made = {op.results[0].value};
    Op weights = op;
    weights.call().arguments.back() = std::array{false, has(1), has(2)};
    weights.results[0] = {};
    std::erase(weights.made, input.made[0]);
    weights.cost.is_estimated = input.cost.is_estimated = true;
    ops.insert(ops.end(), {std::move(weights), std::move(input)});
    return true;
  });
}

void drop_unread_operands(Program& program) {
  for (Op& op : program.ops) {
    if (ignores_second_operand(op)) {
      op.operands[1].ref.value = kNone;
    }
  }
}

}  // namespace refleet::detail
