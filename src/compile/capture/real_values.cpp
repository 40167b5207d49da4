#include "compile/capture/real_values.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "interop/dispatch/op_mode.h"

namespace refleet::detail {
namespace {

/// The ops that the values need, as a program that has no inputs yet and changes nothing.
Program part_that_makes(const Program& whole, std::span<const DummyTensor> dummies) {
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
  for (const DummyTensor& dummy : dummies) {
    part.outputs.push_back(dummy.ref);
    needs_value[dummy.ref.value] = true;
  }
  std::vector<Op> ops;
  for (const Op& op : std::views::reverse(whole.ops)) {
    if (std::ranges::none_of(op.made, [&](ValueId value) { return needs_value[value]; }) &&
        (op.rng() == nullptr || !needs_state[op.rng()->state_after])) {
      continue;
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

bool RealValues::fill(std::span<const DummyTensor> dummies, std::int64_t budget) {
  ++runs_;
  const KernelScope kernels;
  std::ranges::for_each(buffers_.all(), &Buffer::allow_access);
  const auto forbid =
      c10::make_scope_exit([&] { std::ranges::for_each(buffers_.all(), &Buffer::forbid_access); });
  Program part = part_that_makes(program_, dummies);
  std::vector<at::Tensor> inputs;
  for (const Buffer& buffer : buffers_.all()) {
    if (buffer.outlives_step()) {
      part.inputs.push_back({.value = buffer.first, .final_value = buffer.first});
      inputs.push_back(as_bytes(buffer.backup ? buffer.backup : buffer.held));
    }
  }
  std::optional<std::vector<at::Tensor>> outputs;
  rng_states_.from_start([&] { outputs = evaluate_(part, inputs, budget); });
  for (std::size_t index = 0; outputs && index < dummies.size(); ++index) {
    const c10::Storage& target = dummies[index].storage;
    const c10::Storage& source = (*outputs)[index].storage();
    if (target.nbytes() != source.nbytes()) {
      return false;
    }
    copy_into(target, source);
  }
  return outputs.has_value();
}

}  // namespace refleet::detail
