#include "compile/capture/real_values.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "interop/dispatch/op_mode.h"

namespace refleet::detail {
namespace {

/// Computing true values starts from the step's inputs, so doing it for every layer would take
/// quadratic time.
constexpr int kMostPartialRuns = 4;
constexpr std::int64_t kLargestScalarBytes = 16;

/// The ops that the values need, as a program that has no inputs yet and changes nothing.
Program part_that_makes(const Program& whole, std::span<const ValueId> values,
                        const ComputedValues& known) {
  Program part{.values = whole.values,
               .custom_ops = whole.custom_ops,
               .generators = whole.generators,
               .generator_states = whole.generator_states,
               .device = whole.device};
  for (GeneratorUse& use : part.generators) {
    use.final_state = use.initial_state;
  }
  std::vector<bool> needs_value(whole.values.size());
  std::vector<bool> needs_state(whole.generator_states);
  for (const ValueId value : values) {
    part.outputs.push_back(whole_value(whole, value));
    needs_value[value] = true;
  }
  const auto is_known = [&](ValueId value) { return known.contains(value); };
  std::vector<Op> ops;
  for (const Op& op : std::views::reverse(whole.ops)) {
    const bool draws = op.rng() != nullptr && needs_state[op.rng()->state_after];
    if (!draws && std::ranges::none_of(op.made, [&](ValueId made) { return needs_value[made]; })) {
      continue;
    }
    if (!draws && std::ranges::all_of(op.made, is_known)) {
      for (const ValueId value : op.made) {
        part.values[value].origin = Value::Origin::kConstant;
        part.values[value].constant = known.at(value);
      }
      continue;
    }
    for (const ValueId value : op.made) {
      if (whole.values[value].bytes <= kLargestScalarBytes) {
        part.outputs.push_back(whole_value(whole, value));
      }
    }
    for (const Operand& operand : op.operands) {
      if (operand.ref.value != kNone) {
        needs_value[operand.ref.value] = true;
      }
    }
    if (op.rng() != nullptr) {
      needs_state[op.rng()->state_before] = true;
    }
    ops.push_back(op);
    ops.back().source.recompute_id = kNone;
  }
  std::ranges::reverse(ops);
  part.set_ops(std::move(ops));
  return part;
}

}  // namespace

TensorRef whole_value(const Program& program, ValueId value) {
  return {.value = value,
          .meta = {.dtype = at::kByte, .sizes = {program.values[value].bytes}, .strides = {1}}};
}

std::optional<ComputedValues> compute_values(const Program& program,
                                             std::span<const Source> sources,
                                             std::span<const ValueId> values,
                                             const Evaluator& evaluate, std::int64_t budget,
                                             const ComputedValues& known) {
  const KernelScope kernels;
  Program part = part_that_makes(program, values, known);
  std::vector<at::Tensor> inputs;
  for (const auto& [value, storage] : sources) {
    if (program.values[value].origin == Value::Origin::kInput) {
      part.inputs.push_back({.value = value, .final_value = value});
      inputs.push_back(as_bytes(storage));
    }
  }
  const std::optional<std::vector<at::Tensor>> outputs = evaluate(part, inputs, budget);
  if (!outputs) {
    return std::nullopt;
  }
  ComputedValues computed;
  for (std::size_t index = 0; index < outputs->size(); ++index) {
    const ValueId value = part.outputs[index].value;
    const c10::Storage& storage = (*outputs)[index].storage();
    if (std::cmp_equal(storage.nbytes(), program.values[value].bytes)) {
      computed.emplace(value, storage);
    } else if (index < values.size()) {
      return std::nullopt;
    }
  }
  return computed;
}

std::optional<ComputedValues> RealValues::compute(std::span<const ValueId> values,
                                                  std::int64_t budget) {
  if (std::ranges::all_of(values, [&](ValueId value) { return scalars_.contains(value); })) {
    return scalars_;
  }
  // What follows from known numbers alone, as `loss > 5` does, takes no time.
  const bool is_cheap =
      std::ranges::all_of(part_that_makes(program_, values, scalars_).ops, [&](const Op& op) {
        return std::ranges::all_of(op.operands, [&](const Operand& operand) {
          return operand.ref.meta.numel() <= kLargestScalarBytes;
        });
      });
  if (!is_cheap && runs_++ >= kMostPartialRuns) {
    return std::nullopt;
  }
  const AllowedAccess access(buffers_.outliving());
  std::optional<ComputedValues> computed;
  rng_states_.from_start([&] {
    computed = compute_values(program_, buffers_.sources(), values, evaluate_, budget, scalars_);
  });
  if (computed) {
    std::ranges::copy_if(*computed, std::inserter(scalars_, scalars_.end()), [](const auto& entry) {
      return entry.second.nbytes() <= kLargestScalarBytes;
    });
  }
  return computed;
}

}  // namespace refleet::detail
