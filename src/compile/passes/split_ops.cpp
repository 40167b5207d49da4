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

/// Nothing if the kernel, asked for these results alone, gives others or lays them out otherwise.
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

/// Otherwise the kernel would copy it first.
bool is_laid_out(const Operand& operand) {
  return make_dataless_tensor(operand.device, operand.ref.meta).is_contiguous(format_of(operand));
}

bool ignores_second_operand(const Op& op) {
  if (op.name() == "aten::max_pool2d_with_indices_backward") {
    return op.operands.size() == 3 && is_laid_out(op.operands[1]);
  }
  if (op.name() != kConvolutionBackward || op.operands.size() != 3) {
    return false;
  }
  // The kernels of the other kinds take slices of the input.
  const Operand& input = op.operands[1];
  const auto is_one = [](std::int64_t number) { return number == 1; };
  return op.made.size() == 1 && op.results[0].value != kNone &&
         supports(input.device, Feature::kShapeOnlyConvolutionInput) &&
         input.ref.meta.sizes.size() == 4 && op.call().arguments[kGroups].toInt() == 1 &&
         !op.call().arguments[kTransposed].toBool() &&
         std::ranges::all_of(op.call().arguments[kDilation].toIntVector(), is_one) &&
         is_laid_out(input) && format_of(input) == format_of(op.operands[2]);
}

}  // namespace

void split_convolutions(Program& program, OpProfiler& profiler) {
  std::vector<Op> ops;
  for (Op& op : program.ops) {
    if (makes_both_gradients(op)) {
      std::optional<Op> input = part_of(op, {true, false, false}, profiler);
      std::optional<Op> weight = part_of(op, {false, true, op.made.size() == 3}, profiler);
      if (input && weight) {
        ops.insert(ops.end(), {std::move(*weight), std::move(*input)});
        continue;
      }
    }
    ops.push_back(std::move(op));
  }
  program.set_ops(std::move(ops));
}

void drop_unread_operands(Program& program) {
  for (Op& op : program.ops) {
    if (ignores_second_operand(op)) {
      op.operands[1].ref.value = kNone;
    }
  }
}

}  // namespace refleet::detail
