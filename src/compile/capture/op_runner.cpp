#include "compile/capture/op_runner.h"

#include <algorithm>

#include "backend/backend.h"
#include "base/refusal.h"
#include "interop/tensor/fake_storage.h"
#include "interop/tensor/generators.h"
#include "ir/axes.h"
#include "ir/comparison.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

bool returns_single_tensors(const Op& op) {
  return std::ranges::all_of(op.call().handle.schema().returns(), [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  });
}

bool stays_on_device(const Op& op, c10::Device device) {
  const auto is_elsewhere = [&](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().type() != device.type();
  };
  return std::ranges::count(op.operands, device, &Operand::device) == std::ssize(op.operands) &&
         op.call().mode.device == device.type() &&
         std::ranges::none_of(op.call().arguments, is_elsewhere);
}

/// Whether each result is a new floating-point tensor, or undefined. Integers might be indices.
bool only_makes_floats(const Op& op) {
  std::size_t made = 0;
  for (const auto& [value, meta] : op.results) {
    if (value == kNone) {
      continue;
    }
    if (made == op.made.size() || value != op.made[made] || !c10::isFloatingType(meta.dtype)) {
      return false;
    }
    ++made;
  }
  return op.writes.empty() && !op.guard && !op.rng() && !op.made.empty() &&
         returns_single_tensors(op);
}

/// A device's first call of a kernel loads it, tries algorithms and allocates workspaces that stay.
/// No later call pays that time or memory, so it goes to an extra run that changes nothing.
void warm_up_kernel(const Op& op, TracedOperands operands, const at::Generator& generator,
                    c10::DispatchKeySet keys) {
  torch::jit::Stack stack = bind_operands(op, [&](const Operand& operand) {
    const TracedOperand& traced = operands[&operand - op.operands.data()];
    const KernelScope kernels;
    return traced.is_written ? make_tensor(clone_storage(traced.tensor.storage()), operand.ref.meta)
                             : traced.tensor;
  });
  const at::Generator before = generator.defined() ? copy_of(generator) : at::Generator();
  op.call().handle.redispatchBoxed(keys, &stack);
  if (before.defined()) {
    assign_state(generator, before);
  }
}

}  // namespace

OpRunner::OpRunner(const Program& program, MemoryMeter& meter, RngStates& rng_states,
                   const Program* earlier, std::int64_t large_bytes)
    : program_(program),
      meter_(meter),
      rng_states_(rng_states),
      large_bytes_(large_bytes),
      // Only a first capture's times go into a plan.
      profiler_(program, {}, kUnlimitedBytes, kUnlimitedBytes, /*is_careful=*/earlier == nullptr),
      earlier_(earlier) {}

void OpRunner::run(Op& op, const OpInfo& info, TracedOperands operands, bool reads_placeholders,
                   c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const c10::Device device = device_of_call(std::span(stack).last(op.call().arguments.size()));
  op.call().mode = OpMode::current(device.type(), keys);
  if (!infer_shapes(op, stack) && (!reads_placeholders || !dry_run(op, stack))) {
    require_safe_operands(op);
    // Fake operands get zeros for as long as the kernel runs, unless it only makes a view.
    const bool needs_memory = has_inferred_ && !op.has(OpFact::kUndeclaredView);
    std::vector<c10::StorageImpl*> filled;
    for (const TracedOperand& operand : operands) {
      c10::StorageImpl* storage = operand.tensor.storage().unsafeGetStorageImpl();
      if (needs_memory && materialize_fake_storage(*storage)) {
        filled.push_back(storage);
      }
    }
    run_kernel(op, info, operands, device, keys, stack);
    for (c10::StorageImpl* storage : filled) {
      turn_into_fake_storage(*storage);
    }
  }
  meter_.look();
}

void OpRunner::run_kernel(Op& op, const OpInfo& info, TracedOperands operands, c10::Device device,
                          c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  Call& call = op.call();
  at::Generator generator;
  if (info.may_use_rng && !device.is_meta() && !has_dropout_off(call.handle, call.arguments)) {
    const int position = info.generator_argument;
    const bool is_named = position != kNone && call.arguments[position].isGenerator();
    generator = is_named ? call.arguments[position].toGenerator() : default_generator(device);
    call.rng = rng_states_.before_op(generator);
    call.rng->argument = position;
  }
  if (!device.is_cpu() && !info.is_custom && !info.ignores_data) {
    warm_up_kernel(op, operands, generator, keys);
  }
  meter_.take_recent_peak();
  const std::int64_t live_before = meter_.live();
  // The device is still busy with the warm-up, so the time leaves out that of the launch.
  const c10::Device timed = device.is_meta() ? c10::kCPU : device;
  op.cost.seconds =
      backend_for(timed).time(timed, [&] { call.handle.redispatchBoxed(keys, &stack); });
  op.cost.temporary_bytes = meter_.take_recent_peak() - live_before;
  if (call.rng) {
    rng_states_.after_op(generator, *call.rng);
  }
}

bool OpRunner::infer_shapes(Op& op, torch::jit::Stack& stack) {
  const bool may_infer = large_bytes_ != kUnlimitedBytes && returns_single_tensors(op) &&
                         stays_on_device(op, program_.device);
  const std::optional<OpSample> sample = may_infer ? OpSample::of(op, large_bytes_) : std::nullopt;
  if (!sample) {
    return false;
  }
  // Set first, so that an error from the sample leads to a capture without shape inference.
  has_inferred_ = true;
  const OpProfile profile = profiler_.profile(*sample);
  op.cost.seconds = profile.seconds;
  op.cost.is_estimated = op.is_inferred = true;
  // An in-place op returns its first argument, which therefore stays on the stack.
  const bool is_in_place = op.call().handle.schema().is_mutable();
  torch::jit::drop(stack, op.call().arguments.size() - (is_in_place ? 1 : 0));
  for (std::size_t index = 0; index < profile.results.size() && !is_in_place; ++index) {
    const auto& [bytes, meta, device] = profile.results[index];
    if (bytes == 0) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const c10::Storage storage = make_fake_storage(program_.device, bytes);
    if (bytes <= large_bytes_) {
      materialize_fake_storage(*storage.unsafeGetStorageImpl());
    }
    stack.emplace_back(make_tensor(storage, meta));
  }
  return true;
}

bool OpRunner::dry_run(Op& op, torch::jit::Stack& stack) const {
  const Op* known = earlier_counterpart(op);
  if (known == nullptr || !only_makes_floats(*known)) {
    return false;
  }
  torch::jit::drop(stack, op.call().arguments.size());
  op.cost = {.seconds = known->cost.seconds, .temporary_bytes = known->cost.temporary_bytes};
  for (const TensorRef& result : known->results) {
    if (result.value == kNone) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const Value& value = earlier_->values[result.value];
    stack.emplace_back(make_tensor(allocate_storage(value.device, value.bytes), result.meta));
    op.cost.temporary_bytes += earlier_->counted_bytes(result.value);
  }
  return true;
}

/// The op that the earlier program has at this place, if that is the same call.
const Op* OpRunner::earlier_counterpart(const Op& op) const {
  const std::size_t id = program_.ops.size();
  const bool matches =
      earlier_ != nullptr && id < earlier_->ops.size() && same_call(earlier_->ops[id], op);
  return matches ? &earlier_->ops[id] : nullptr;
}

void OpRunner::note_recorded(const Op& op) {
  if (op.guard) {
    require_real_operands(op);
  }
  const bool makes_dummies = op.is_inferred || reads_dummy(op);
  is_dummy_.resize(program_.values.size());
  for (const ValueId value : op.made) {
    is_dummy_[value] = makes_dummies;
  }
  if (const Op* known = earlier_counterpart(op); known == nullptr || known->guard != op.guard) {
    earlier_ = nullptr;
  }
}

Buffers::Filling OpRunner::filling_for(ValueId value) const {
  using enum Buffers::Filling;
  const Buffers::Filling usual = earlier_ != nullptr ? kUninitialized : kZeros;
  return may_be_fake(value) ? kFake : usual;
}

bool OpRunner::may_be_fake(ValueId value) const {
  return has_inferred_ && program_.values[value].device == program_.device &&
         program_.values[value].bytes > large_bytes_;
}

bool OpRunner::is_dummy(ValueId value) const {
  return value != kNone && value < std::ssize(is_dummy_) && is_dummy_[value];
}

bool OpRunner::reads_dummy(const Op& op) const {
  return std::ranges::any_of(op.operands,
                             [&](const Operand& operand) { return is_dummy(operand.ref.value); });
}

void OpRunner::require_real_operands(const Op& op) const {
  const auto is_fake = [&](const Operand& operand) {
    const ValueId value = operand.ref.value;
    return value != kNone && may_be_fake(value) && producer_of(program_, value) != nullptr;
  };
  if (reads_dummy(op) || std::ranges::any_of(op.operands, is_fake)) {
    throw Refusal("it looks at values that were not computed", "Capture it in full");
  }
}

/// Dummy values must not fail an assertion in a device's kernel, since the process could not use
/// the device again.
void OpRunner::require_safe_operands(const Op& op) const {
  if (program_.device.is_cpu() || !reads_dummy(op)) {
    return;
  }
  const auto may_be_index = [&](const Operand& operand) {
    return is_dummy(operand.ref.value) &&
           c10::isIntegralType(operand.ref.meta.dtype, /*includeBool=*/false);
  };
  const bool takes_any_integers = (axes_of(op) && !op.name().starts_with("aten::nll_loss")) ||
                                  op.has(OpFact::kTakesAnyIntegers);
  if (op.has(OpFact::kAssertsOnValues) ||
      (!takes_any_integers && std::ranges::any_of(op.operands, may_be_index))) {
    throw Refusal("it checks or indexes with values that were not computed", "Capture it in full");
  }
}

}  // namespace refleet::detail
