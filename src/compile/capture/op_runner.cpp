#include "compile/capture/op_runner.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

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

/// A sample's tensors each take up to this part of the budget, and ops that run leave room for
/// four.
constexpr std::int64_t kBudgetPerSampledTensor = 16;
constexpr std::int64_t kSampledTensors = 4;
/// Larger samples leave holes in the heap, which count under a limit such as `ulimit -d`.
constexpr std::int64_t kSmallSampleBytes = 1 << 20;
/// Temporaries up to this size are scalars and the like, which do not grow with the op.
constexpr std::int64_t kLargestFixedTemporaryBytes = 4 << 10;

/// On the CPU, how many numbers these draw depends on their operands' values.
constexpr auto kOpsWithVaryingDraws =
    std::to_array<std::string_view>({"aten::poisson", "aten::binomial", "aten::_standard_gamma",
                                     "aten::_sample_dirichlet", "aten::rrelu_with_noise"});

/// The op's largest tensor, where a result counts as float32. Tensors from before the step count
/// only if `counts_inputs`.
std::int64_t largest_tensor_bytes(const Program& program, const Op& op, bool counts_inputs) {
  std::int64_t largest = sizeof(float);
  if (const std::optional<Axes> axes = axes_of(op)) {
    largest *= axes->result_numel(axes->sizes);
  }
  for (const Operand& operand : op.operands) {
    if (const ValueId value = operand.ref.value;
        counts_inputs || value == kNone || program.values[value].origin == Value::Origin::kOp) {
      TensorMeta meta = operand.ref.meta;
      meta.offset = 0;
      largest = std::max(largest, meta.extent_bytes());
    }
  }
  return largest;
}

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

/// Whether the strides are those of a new contiguous tensor, but for broadcast dimensions.
bool has_default_strides(const Operand& operand) {
  const TensorMeta& meta = operand.ref.meta;
  std::int64_t stride = 1;
  for (std::size_t index = meta.sizes.size(); index-- > 0;) {
    if (meta.strides[index] != 0 &&
        meta.strides[index] != std::exchange(stride, stride * meta.sizes[index])) {
      return false;
    }
  }
  return true;
}

/// A sample may give a dimension of size 1 another stride than the whole op would. Kernels choose
/// their memory format by those strides, and so their rounding.
bool shows_exact_strides(const Op& op, const OpProfile& profile) {
  const auto has_size_one = [](const auto& tensor) {
    return std::ranges::count(tensor.meta.sizes, 1) > 0;
  };
  return std::ranges::all_of(op.operands, has_default_strides) ||
         (std::ranges::none_of(op.operands, has_size_one, &Operand::ref) &&
          std::ranges::none_of(profile.results, has_size_one));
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
                   const PlainMemory& plain_memory, const Program* earlier,
                   const InferenceRule& rule)
    : program_(program),
      meter_(meter),
      rng_states_(rng_states),
      plain_memory_(plain_memory),
      rule_(rule),
      // Only a first capture's times go into a plan.
      profiler_(program, {}, kUnlimitedBytes, kUnlimitedBytes, /*is_careful=*/earlier == nullptr),
      earlier_(earlier) {}

void OpRunner::run(Op& op, const OpInfo& info, TracedOperands operands, bool reads_placeholders,
                   c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const c10::Device device = device_of_call(std::span(stack).last(op.call().arguments.size()));
  op.call().mode = OpMode::current(device.type(), keys);
  const bool is_trusted = std::exchange(trusts_operands_, false);
  if (is_trusted ||
      (!infer_shapes(op, operands, stack) && (!reads_placeholders || !dry_run(op, stack)))) {
    if (!is_trusted) {
      require_safe_operands(op, operands);
    }
    // Fake operands get zeros for as long as the kernel runs, unless it only makes a view.
    const bool needs_memory = has_inferred() && !op.has(OpFact::kUndeclaredView);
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

std::int64_t OpRunner::inference_threshold(const Op& op, TracedOperands operands) const {
  std::int64_t bytes = meter_.live() + largest_tensor_bytes(program_, op, /*counts_inputs=*/false);
  for (const TracedOperand& operand : operands) {
    bytes += operand.is_fake() ? static_cast<std::int64_t>(operand.tensor.storage().nbytes()) : 0;
  }
  const std::int64_t limit = rule_.limit(std::max(plain_memory_.peak(), bytes));
  const std::int64_t sample_bytes = limit / kBudgetPerSampledTensor;
  const bool is_near_limit = bytes > limit - (kSampledTensors * sample_bytes);
  return std::max(rule_.small_bytes,
                  is_near_limit ? std::min(rule_.large_bytes, sample_bytes) : rule_.large_bytes);
}

std::int64_t OpRunner::spare_bytes() const {
  return std::max<std::int64_t>(rule_.limit(plain_memory_.peak()) - meter_.live(), 1);
}

bool OpRunner::infer_shapes(Op& op, TracedOperands operands, torch::jit::Stack& stack) {
  if (rule_.small_bytes == kUnlimitedBytes || !returns_single_tensors(op) ||
      !stays_on_device(op, program_.device) || (rule_.is_exact && is_elementwise_loss(op))) {
    return false;
  }
  const std::int64_t threshold = inference_threshold(op, operands);
  std::optional<OpSample> sample =
      threshold == kUnlimitedBytes ? std::nullopt : OpSample::of(op, threshold);
  // To run an op on even a thin slice of a fake tensor, all of it would need memory.
  if (!sample && std::ranges::any_of(operands, &TracedOperand::is_fake)) {
    sample = OpSample::of_any_size(op, threshold);
  }
  if (!sample) {
    return false;
  }
  // With no tiling the op is measured later, so this estimate of its time matters little.
  if (rule_.is_exact && program_.device.is_cpu() && threshold > kSmallSampleBytes) {
    sample = OpSample::of(op, kSmallSampleBytes).value_or(*sample);
  }
  // Set first, so that an error from the sample leads to a capture without shape inference.
  fake_bytes_ = std::min(fake_bytes_, threshold);
  const OpProfile profile = profiler_.profile(*sample);
  const bool has_large_temporaries = profile.temporary_bytes > kLargestFixedTemporaryBytes;
  if (rule_.is_exact &&
      (!shows_exact_strides(op, profile) || (rule_.needs_temporaries && has_large_temporaries))) {
    return false;
  }
  op.cost.seconds = profile.seconds;
  op.cost.temporary_bytes = has_large_temporaries ? 0 : profile.temporary_bytes;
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
    op.cost.temporary_bytes += bytes;
    const c10::Storage storage = make_fake_storage(program_.device, bytes);
    if (bytes <= threshold) {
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
  std::int64_t bytes = inferred_bytes_behind(op);
  if (op.is_inferred) {
    bytes = std::max(bytes, largest_tensor_bytes(program_, op, /*counts_inputs=*/true));
  }
  if (op.rng() != nullptr) {
    bytes = std::max(bytes, inferred_bytes_of_states_);
    if (std::ranges::count(kOpsWithVaryingDraws, op.name()) > 0) {
      inferred_bytes_of_states_ = bytes;
    }
  }
  inferred_bytes_.resize(program_.values.size());
  for (const ValueId value : op.made) {
    inferred_bytes_[value] = bytes;
  }
  if (const Op* known = earlier_counterpart(op); known == nullptr || known->guard != op.guard) {
    earlier_ = nullptr;
  }
}

Buffers::Filling OpRunner::filling_for(ValueId value) const {
  using enum Buffers::Filling;
  const Buffers::Filling usual = earlier_ != nullptr ? kUninitialized : kZeros;
  return program_.counted_bytes(value) > fake_bytes_ ? kFake : usual;
}

std::int64_t OpRunner::inferred_bytes_behind(ValueId value) const {
  return value != kNone && value < std::ssize(inferred_bytes_) ? inferred_bytes_[value] : 0;
}

std::int64_t OpRunner::inferred_bytes_behind(const Op& op) const {
  std::int64_t bytes = 0;
  for (const Operand& operand : op.operands) {
    bytes = std::max(bytes, inferred_bytes_behind(operand.ref.value));
  }
  return bytes;
}

void OpRunner::refuse_dummies(const Op& op, TracedOperands operands) {
  needed_by_ = op.name();
  needed_bytes_ = std::max(needed_bytes_, inferred_bytes_behind(op));
  for (const TracedOperand& operand : operands) {
    if (operand.is_fake()) {
      needed_bytes_ = std::max(needed_bytes_, program_.values[operand.buffer->current].bytes);
    }
  }
  throw Refusal("it needs values that were not computed", "Capture it in full");
}

/// Dummy values must not fail an assertion in a device's kernel, since the process could not use
/// the device again.
void OpRunner::require_safe_operands(const Op& op, TracedOperands operands) {
  if (program_.device.is_cpu() || inferred_bytes_behind(op) == 0) {
    return;
  }
  const auto may_be_index = [&](const Operand& operand) {
    return is_dummy(operand.ref.value) &&
           c10::isIntegralType(operand.ref.meta.dtype, /*includeBool=*/false);
  };
  const std::optional<Axes> axes = axes_of(op);
  const bool takes_any_integers =
      (axes && !axes->reads_indices) || op.has(OpFact::kTakesAnyIntegers);
  if (op.has(OpFact::kAssertsOnValues) ||
      (!takes_any_integers && std::ranges::any_of(op.operands, may_be_index))) {
    refuse_dummies(op, operands);
  }
}

}  // namespace refleet::detail
