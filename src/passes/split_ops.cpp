#include "passes/split_ops.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "program/editing.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kConvolutionBackward = "aten::convolution_backward";
constexpr int kDilation = 6;
constexpr int kTransposed = 7;
constexpr int kGroups = 9;
constexpr int kOutputMask = 10;
/// Our kernel runs along the elements that a sample has in a channel.
constexpr std::int64_t kFewestPerPlane = 16;

/// Some backends return gradients that nobody asked for.
bool makes_both_gradients(const Op& op) {
  if (op.name != kConvolutionBackward) {
    return false;
  }
  const c10::List<bool> mask = op.arguments[kOutputMask].toBoolList();
  return mask[0] && mask[1] && std::ssize(op.made) == (mask[2] ? 3 : 2);
}

/// Nothing if the kernel, asked for these results alone, gives others or lays them out otherwise.
std::optional<Op> part_of(const Op& op, std::array<bool, 3> mask, Prober& prober) {
  Op part = op;
  part.arguments[kOutputMask] = mask;
  part.made.clear();
  const Probe probe = prober.probe(part);
  for (std::size_t index = 0; index < mask.size(); ++index) {
    if (!mask.at(index)) {
      part.results[index] = {};
    } else {
      part.made.push_back(part.results[index].value);
    }
    if (probe.results[index].geometry != part.results[index].geometry) {
      return std::nullopt;
    }
  }
  prober.measure(part);
  return part;
}

c10::MemoryFormat format_of(const Operand& operand) {
  return make_dataless_tensor(operand.device, operand.ref.geometry).suggest_memory_format();
}

/// Otherwise the kernel would copy it first.
bool is_laid_out(const Operand& operand) {
  return make_dataless_tensor(operand.device, operand.ref.geometry)
      .is_contiguous(format_of(operand));
}

bool ignores_second_operand(const Op& op) {
  if (op.name == "aten::max_pool2d_with_indices_backward") {
    return op.operands.size() == 3 && is_laid_out(op.operands[1]);
  }
  if (op.name != kConvolutionBackward || op.operands.size() != 3) {
    return false;
  }
  // The kernels of the other kinds take slices of the input.
  const Operand& input = op.operands[1];
  const auto is_one = [](std::int64_t number) { return number == 1; };
  return op.made.size() == 1 && op.results[0].value != kNone && input.device.is_cpu() &&
         input.ref.geometry.sizes.size() == 4 && op.arguments[kGroups].toInt() == 1 &&
         !op.arguments[kTransposed].toBool() &&
         std::ranges::all_of(op.arguments[kDilation].toIntVector(), is_one) && is_laid_out(input) &&
         format_of(input) == format_of(op.operands[2]);
}

bool is_splittable_norm(const Op& op) {
  constexpr int kTraining = 5;
  if (op.name != "aten::native_batch_norm" || !op.arguments[kTraining].toBool()) {
    return false;
  }
  const Geometry& input = op.operands[0].ref.geometry;
  const auto is_host_float = [](const Operand& operand) {
    return operand.device.is_cpu() && operand.ref.geometry.dtype == at::kFloat &&
           (operand.argument == 0 || operand.ref.geometry.sizes.size() == 1);
  };
  const Geometry contiguous = contiguous_geometry(at::kFloat, input.sizes);
  // Two statistics in one storage would need the second write to follow the first.
  const auto statistics = std::ranges::count_if(
      op.operands, [](const Operand& operand) { return operand.argument > 2; });
  return std::ranges::all_of(op.operands, is_host_float) && std::ssize(op.writes) == statistics &&
         input.numel() >= kFewestPerPlane * input.sizes[0] * input.sizes[1] && input.numel() > 0 &&
         same_layout(input, contiguous) && same_layout(op.results[0].geometry, contiguous);
}

void append_split_norm(Program& program, const Op& norm, Prober& prober, std::vector<Op>& ops) {
  constexpr int kRunningMean = 3;
  constexpr int kMomentum = 6;
  const TensorRef& input = norm.operands[0].ref;
  Op statistics =
      make_op(program, norm, "refleet::batch_statistics",
              {input, argument_of(norm, 1), argument_of(norm, 2), norm.arguments.back()});
  prober.complete(program, statistics);
  for (const std::size_t index : {0, 1}) {
    statistics.results[index] = norm.results[index + 1];
    statistics.made[index] = norm.results[index + 1].value;
  }
  ops.push_back(statistics);
  for (const Operand& running : norm.operands) {
    if (running.argument >= kRunningMean) {
      const TensorRef& latest = statistics.results[running.argument == kRunningMean ? 0 : 2];
      Op& update = ops.emplace_back(make_op(program, norm, "aten::lerp_.Scalar",
                                            {running.ref, latest, norm.arguments[kMomentum]}));
      update.writes = {*std::ranges::find(norm.writes, running.ref.value, &Write::before)};
      take_over(update, {.value = update.writes[0].after, .geometry = running.ref.geometry});
    }
  }
  const auto by_channel = [&](const TensorRef& vector) {
    c10::DimVector sizes(input.geometry.sizes.size() - 1, 1);
    sizes[0] = vector.geometry.numel();
    return TensorRef{.value = vector.value, .geometry = contiguous_geometry(at::kFloat, sizes)};
  };
  Op& apply = ops.emplace_back(
      make_op(program, norm, "aten::addcmul",
              {by_channel(statistics.results[4]), input, by_channel(statistics.results[3])}));
  take_over(apply, norm.results[0]);
}

}  // namespace

void split_batch_norms(Program& program, Prober& prober) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (is_splittable_norm(op)) {
      append_split_norm(program, op, prober, ops);
    } else {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

void split_convolutions(Program& program, Prober& prober) {
  std::vector<Op> ops;
  for (Op& op : program.ops) {
    if (makes_both_gradients(op)) {
      std::optional<Op> input = part_of(op, {true, false, false}, prober);
      std::optional<Op> weight = part_of(op, {false, true, op.made.size() == 3}, prober);
      if (input && weight) {
        ops.insert(ops.end(), {std::move(*weight), std::move(*input)});
        continue;
      }
    }
    ops.push_back(std::move(op));
  }
  program.set_ops(std::move(ops));
}

void split_layer_norms(Program& program) {
  std::vector<Op> ops;
  for (Op& op : program.ops) {
    const auto has = [&](std::size_t result) { return op.results[result].value != kNone; };
    if (op.name == "aten::native_layer_norm_backward" && has(0) && op.made.size() > 1) {
      Op input = op;
      input.arguments.back() = std::array{true, false, false};
      input.results[1] = input.results[2] = {};
      input.made = {op.results[0].value};
      Op weights = op;
      weights.arguments.back() = std::array{false, has(1), has(2)};
      weights.results[0] = {};
      std::erase(weights.made, input.made[0]);
      weights.is_estimated = input.is_estimated = true;
      ops.insert(ops.end(), {std::move(weights), std::move(input)});
    } else {
      ops.push_back(std::move(op));
    }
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
