// Splits batch norm into a reduction, which finds the statistics, and elementwise ops. The CPU uses
// our own kernel for the first, and a device with generated kernels uses ATen's.
#include <ATen/ops/addcmul.h>
#include <ATen/ops/batch_norm_update_stats.h>
#include <ATen/ops/native_batch_norm.h>

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "backend/backend.h"
#include "backend/reference.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr int kRunningMean = 3;
constexpr int kTraining = 5;
constexpr int kMomentum = 6;
/// The input, the weight, the bias and both running statistics.
constexpr std::size_t kAllTensors = 5;
/// Our kernel vectorises over a plane: the elements that one sample has in one channel.
constexpr std::int64_t kMinPlaneElements = 16;

/// Views a vector with one entry for each channel so that it broadcasts against the norm's input.
TensorRef by_channel(const Op& norm, TensorRef vector) {
  for (std::size_t axis = 2; axis < norm.operands[0].ref.meta.sizes.size(); ++axis) {
    vector.meta.sizes.push_back(1);
    vector.meta.strides.push_back(1);
  }
  return vector;
}

bool can_use_own_statistics(const Op& op) {
  const TensorMeta& input = op.operands[0].ref.meta;
  const auto is_supported = [](const Operand& operand) {
    return supports(operand.device, Feature::kHandWrittenOps) &&
           operand.ref.meta.dtype == at::kFloat &&
           (operand.argument == 0 || operand.ref.meta.sizes.size() == 1);
  };
  const TensorMeta contiguous = contiguous_meta(at::kFloat, input.sizes);
  // Two statistics in one storage would need the second write to follow the first.
  const auto statistics = std::ranges::count_if(
      op.operands, [](const Operand& operand) { return operand.argument > 2; });
  return std::ranges::all_of(op.operands, is_supported) && std::ssize(op.writes) == statistics &&
         input.numel() >= kMinPlaneElements * input.sizes[0] * input.sizes[1] &&
         input.numel() > 0 && same_layout(input, contiguous) &&
         same_layout(op.results[0].meta, contiguous);
}

void append_own_split(Program& program, const Op& norm, OpProfiler& profiler,
                      std::vector<Op>& ops) {
  const TensorRef& input = norm.operands[0].ref;
  Op statistics =
      make_op(program, norm, "refleet::batch_statistics",
              {input, argument_of(norm, 1), argument_of(norm, 2), norm.call().arguments.back()});
  profiler.complete(program, statistics);
  for (const std::size_t index : {0, 1}) {
    statistics.results[index] = norm.results[index + 1];
    statistics.made[index] = norm.results[index + 1].value;
  }
  ops.push_back(statistics);
  for (const Operand& running : norm.operands) {
    if (running.argument >= kRunningMean) {
      const TensorRef& latest = statistics.results[running.argument == kRunningMean ? 0 : 2];
      Op& update =
          ops.emplace_back(make_op(program, norm, "aten::lerp_.Scalar",
                                   {running.ref, latest, norm.call().arguments[kMomentum]}));
      update.writes = {*std::ranges::find(norm.writes, running.ref.value, &Write::before)};
      take_over(update, {.value = update.writes[0].after, .meta = running.ref.meta});
    }
  }
  Op& apply = ops.emplace_back(make_op(
      program, norm, "aten::addcmul",
      {by_channel(norm, statistics.results[4]), input, by_channel(norm, statistics.results[3])}));
  take_over(apply, norm.results[0]);
}

/// Other layouts and sizes take another of CUDA's kernels, which split_is_exact() does not try.
bool can_use_aten_statistics(const Program& program, const Op& op) {
  const auto is_float_vector = [](const Operand& operand) {
    return operand.argument == 0 ||
           (operand.ref.meta.dtype == at::kFloat && operand.ref.meta.sizes.size() == 1 &&
            is_contiguous(operand.ref.meta));
  };
  const TensorMeta& input = op.operands[0].ref.meta;
  const at::Tensor shape = make_dataless_tensor(program.device, input);
  return supports(program.device, Feature::kGeneratedKernels) &&
         op.operands[0].device == program.device && op.operands.size() == kAllTensors &&
         std::ranges::all_of(op.operands, is_float_vector) && op.writes.size() == 2 &&
         input.numel() > input.sizes[1] &&
         input.numel() < std::numeric_limits<std::int32_t>::max() &&
         shape.is_contiguous(shape.suggest_memory_format()) &&
         same_layout(op.results[0].meta, input);
}

/// Compares the ops of append_aten_split() with batch norm, in float32, where any difference shows.
bool split_is_exact(const Op& norm, c10::Device device) {
  constexpr std::int64_t kChannels = 64;
  const KernelScope kernels;
  const auto sample = [&](c10::IntArrayRef sizes, int seed) {
    return sample_tensor(device, contiguous_meta(at::kFloat, sizes), seed,
                         /*with_edge_cases=*/false);
  };
  const double momentum = norm.call().arguments[kMomentum].toDouble();
  const double eps = norm.call().arguments.back().toDouble();
  const at::Tensor weight = sample({kChannels, 1}, 1);
  const at::Tensor bias = sample({kChannels, 1}, 2);
  // With one element in a plane, the channels are last.
  return std::ranges::all_of(std::array<std::int64_t, 2>{1, 3}, [&](std::int64_t plane) {
    const at::Tensor input = sample({8, kChannels, plane}, 0);
    const at::Tensor running = sample({2, kChannels}, 3);
    const at::Tensor expected_running = running.clone();
    const auto [expected, expected_mean, expected_scale] =
        at::native_batch_norm(input, weight.flatten(), bias.flatten(), expected_running[0],
                              expected_running[1], /*training=*/true, momentum, eps);
    const auto [mean, variance] =
        at::batch_norm_update_stats(input, running[0], running[1], momentum);
    const at::Tensor scale = variance.add(eps).rsqrt();
    return same_bits(running, expected_running) && same_bits(mean, expected_mean) &&
           same_bits(scale, expected_scale) &&
           same_bits(
               at::addcmul(bias, input.sub(mean.unsqueeze(1)).mul(weight), scale.unsqueeze(1)),
               expected);
  });
}

void append_aten_split(Program& program, const Op& norm, std::vector<Op>& ops) {
  const TensorRef& input = norm.operands[0].ref;
  const auto append = [&](std::string_view name, const std::vector<NewArgument>& arguments,
                          TensorMeta like) {
    like.dtype = at::kFloat;
    return add_result(program, ops.emplace_back(make_op(program, norm, name, arguments)), like,
                      program.device);
  };
  const TensorRef& mean = norm.results[1];
  const TensorRef& scale = norm.results[2];
  const TensorRef variance =
      append("aten::batch_norm_update_stats",
             {input, argument_of(norm, kRunningMean), argument_of(norm, kRunningMean + 1),
              norm.call().arguments[kMomentum]},
             scale.meta);
  Op& statistics = ops.back();
  statistics.writes = norm.writes;
  statistics.results = {mean, variance};
  statistics.made = {norm.writes[0].after, norm.writes[1].after, mean.value, variance.value};
  const TensorRef padded =
      append("aten::add.Scalar", {variance, norm.call().arguments.back()}, scale.meta);
  take_over(ops.emplace_back(make_op(program, norm, "aten::rsqrt", {padded})), scale);

  const TensorRef& result = norm.results[0];
  TensorRef value = append("aten::sub.Tensor", {input, by_channel(norm, mean)}, result.meta);
  value = append("aten::mul.Tensor", {value, by_channel(norm, norm.operands[1].ref)}, result.meta);
  value =
      append("aten::addcmul",
             {by_channel(norm, norm.operands[2].ref), value, by_channel(norm, scale)}, result.meta);
  take_over(ops.emplace_back(make_op(program, norm, "aten::_to_copy", {value, result.meta.dtype})),
            result);
}

}  // namespace

void split_batch_norms(Program& program, OpProfiler& profiler, bool exact) {
  replace_ops(program, [&](const Op& op, std::vector<Op>& ops) {
    if (op.name() != "aten::native_batch_norm" || !op.call().arguments[kTraining].toBool()) {
      return false;
    }
    if (!exact && can_use_own_statistics(op)) {
      append_own_split(program, op, profiler, ops);
    } else if (can_use_aten_statistics(program, op) &&
               (!exact || split_is_exact(op, program.device))) {
      append_aten_split(program, op, ops);
    } else {
      return false;
    }
    return true;
  });
}

}  // namespace refleet::detail
