#include "compile/capture/tracer.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/tensor/fake_storage.h"
#include "interop/tensor/generators.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Larger frozen inputs stay accessible, as other threads may be reading a data set or a teacher.
constexpr std::size_t kLargestOpsOnlyFrozenBytes = 64 << 10;
/// Computing true values starts from the step's inputs, so doing it for every layer would take
/// quadratic time.
constexpr int kMostPartialRuns = 4;

bool holds_only_tensors(const c10::IValue& result) {
  return result.isTensor() || result.isTensorList() || result.isNone();
}

/// Whether the schema allows results other than tensors, which the step's code can then look at.
bool may_leak_values(const Op& op) {
  const auto is_tensors = [](const c10::Argument& result) {
    return result.type()->isSubtypeOf(*c10::OptionalType::ofTensor()) ||
           result.type()->isSubtypeOf(*c10::ListType::ofTensors());
  };
  return !std::ranges::all_of(op.call().handle.schema().returns(), is_tensors) &&
         !op.has(OpFact::kFusedAttention);
}

/// Only the executor waits for such a copy, so no pass may run it by itself.
bool copies_to_host_in_background(const Op& op) {
  if (op.name() != "aten::_to_copy" || op.operands.empty() || op.operands[0].device.is_cpu()) {
    return false;
  }
  const c10::IValue& target = argument_named(op, "device");
  return target.isDevice() && target.toDevice().is_cpu() &&
         argument_named(op, "non_blocking").toBool();
}

}  // namespace

Tracer::Tracer(Program& program, const StepFunction& function, MemoryMeter& meter,
               const std::set<int>& keep_real, const CaptureOptions& options)
    : program_(program),
      function_(function),
      runner_(program, meter, rng_states_, plain_memory_, options.earlier, options.inference),
      real_values_(program, buffers_, rng_states_, options.evaluate),
      placeholders_(program, buffers_, runner_, keep_real),
      leaves_(function, [this](const at::Tensor& leaf, const at::Tensor& gradient) {
        noting_refusal([&] { record_gradient(leaf, gradient); });
      }) {
  rng_states_.track(default_generator(c10::kCPU));
  rng_states_.track(default_generator(program.device));
}

void Tracer::noting_refusal(c10::function_ref<void()> action) {
  try {
    action();
  } catch (const Refusal& refusal) {
    if (!refusal_) {
      refusal_ = refusal.at(function_.location());
    }
    throw;
  } catch (...) {
    has_failed_op_ = true;
    throw;
  }
}

void Tracer::add_input(const at::Tensor& tensor, bool is_rebased) {
  const bool ops_only = is_rebased || tensor.requires_grad() ||
                        tensor.storage().nbytes() <= kLargestOpsOnlyFrozenBytes;
  input_indices_.emplace(tensor.unsafeGetTensorImpl(), input_buffers_.size());
  input_buffers_.push_back(&buffers_.add_input(tensor, ops_only));
  input_states_.add(tensor, is_rebased);
  leaves_.add_outside(tensor);
}

void Tracer::observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                     torch::jit::Stack& stack) {
  const OpInfo& info = op_infos_.try_emplace(handle, handle).first->second;
  noting_refusal([&] {
    checks_.require_callers_stream(std::span(stack).last(handle.schema().arguments().size()));
    if (info.is_marker && has_fact(handle.schema().name(), OpFact::kRecordsStream)) {
      checks_.skip_record_stream(stack, buffers_);
    } else if (info.is_marker) {
      handle.redispatchBoxed(keys, &stack);
    } else if (info.only_views) {
      run_view(handle, info, keys, stack);
    } else {
      try {
        record(handle, info, keys, stack);
      } catch (const c10::NotImplementedError&) {
        throw;
      } catch (...) {
        failed_on_values_ = handle.schema().name();
        throw;
      }
    }
  });
}

void Tracer::require_no_caught_error() const {
  if (!failed_on_values_.empty()) {
    throw Refusal(format("it catches an error from {}, and a program would take the same path on "
                         "data that gives none",
                         failed_on_values_),
                  "Test for the failure with `if`, as the `_ex` functions of torch.linalg allow");
  }
}

Buffer& Tracer::buffer_of_operand(const at::Tensor& tensor) {
  if (input_states_.is_gradient(tensor)) {
    throw Refusal("it reads or writes a .grad, which a program adds to only as it ends",
                  "Clear and read gradients outside the step, use autograd.grad inside it");
  }
  const bool is_new = buffers_.find(tensor) == nullptr;
  Buffer& buffer = buffers_.resolve(tensor);
  if (is_new) {
    leaves_.add_outside(tensor);
  }
  if (buffer.outlives_step()) {
    leaves_.add_operand(tensor);
  }
  return buffer;
}

/// A view leaves no op, since each use records its own shape and strides. An op that resizes
/// may grow the storage, which counts as a write.
void Tracer::run_view(const c10::OperatorHandle& handle, const OpInfo& info,
                      c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const at::Tensor base = std::span(stack).last(schema.arguments().size())[0].toTensor();
  if (is_literal(base)) {
    // A view of a Python number, such as backward's conjugate of 1j, is an ordinary tensor.
    if (base.defined() && base.unsafeGetTensorImpl()->is_wrapped_number() &&
        buffers_.find(base) == nullptr) {
      buffers_.add_constant(base);
    }
    handle.redispatchBoxed(keys, &stack);
    return;
  }
  require_plain(base, schema.name() + " takes");
  if (info.lifts_constant && buffers_.find(base) == nullptr) {
    buffers_.add_constant(base);
  }
  const Buffer& buffer = buffer_of_operand(base);
  if (has_fact(schema.name(), OpFact::kResizes)) {
    record(handle, info, keys, stack);
    return;
  }
  buffer.allow_access();
  const auto forbid = c10::make_scope_exit([&] { buffer.forbid_access(); });
  handle.redispatchBoxed(keys, &stack);
  for_each_tensor(std::span(stack).last(schema.returns().size()),
                  [&](const at::Tensor& view, int /*position*/, int /*element*/) {
                    require_plain(view, schema.name() + " returns");
                    if (!same_storage(view.storage(), base.storage())) {
                      throw Refusal(schema.name() + " claims to return a view, but made a copy",
                                    "Use clone() there");
                    }
                    if (buffer.outlives_step() && !view.is_same(base)) {
                      leaves_.add_inside(view);
                    }
                  });
}

std::vector<TracedOperand> Tracer::record_operands(Op& op, const OpInfo& info,
                                                   std::span<const c10::IValue> arguments) {
  std::vector<TracedOperand> operands;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (is_literal(tensor)) {
      return;
    }
    require_plain(tensor, op.name() + " takes");
    ValueId value = kNone;
    if (!info.ignores_data) {
      Buffer& buffer = buffer_of_operand(tensor);
      value = buffers_.current_value(buffer, tensor);
      operands.push_back({.tensor = tensor,
                          .buffer = &buffer,
                          .is_written = writes_argument(op.call().handle, arguments, position)});
    }
    add_operand(op, tensor, position, element, value);
  });
  keep_literals(op, arguments);
  return operands;
}

void Tracer::record(const c10::OperatorHandle& handle, const OpInfo& info, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack) {
  const auto arguments = std::span(stack).last(handle.schema().arguments().size());
  Op op{.kind = Call(handle)};
  checks_.require_replayable(op, info, arguments);
  const std::vector<TracedOperand> operands = record_operands(op, info, arguments);
  op.has_side_effect = info.is_custom || copies_to_host_in_background(op);
  const bool shapes_vary = info.is_custom || shapes_depend_on_values(handle, arguments);
  if (runner_.has_inferred() && !info.ignores_data && (shapes_vary || may_leak_values(op))) {
    make_operands_real(op, operands);
  }
  const bool reads_placeholders = std::ranges::any_of(operands, [&](const TracedOperand& operand) {
    return operand.is_placeholder() || placeholders_.is_tainted(operand.buffer->current);
  });

  std::ranges::for_each(operands, &Buffer::allow_access, &TracedOperand::buffer);
  const auto forbid = c10::make_scope_exit(
      [&] { std::ranges::for_each(operands, &Buffer::forbid_access, &TracedOperand::buffer); });
  const std::vector<std::size_t> checksums = back_up_operands(info, operands);
  plain_memory_.remove_dead();
  runner_.run(op, info, operands, reads_placeholders, keys, stack);
  require_declared_writes(op, operands, checksums);

  const auto results = std::span(stack).last(handle.schema().returns().size());
  record_writes(op, operands);
  record_results(op, info, results);
  const bool leaks_values =
      !std::ranges::all_of(results, holds_only_tensors) && !op.has(OpFact::kFusedAttention);
  if (!info.ignores_data && (shapes_vary || leaks_values)) {
    op.guard = describe_outcome(results);
  }
  if (info.is_custom) {
    program_.custom_ops.try_emplace(op.name(), handle);
  }
  // An op with no results is a check. One that only returns old values is an undeclared view.
  if (!op.made.empty() || op.guard || op.rng() || results.empty()) {
    append(std::move(op), operands);
  }
}

/// For an op that shows its operands to code of the user's, which must never see dummy values.
void Tracer::make_operands_real(const Op& op, TracedOperands operands) {
  std::vector<DummyTensor> dummies;
  for (std::size_t index = 0; index < operands.size(); ++index) {
    if (const TensorRef& ref = op.operands[index].ref; runner_.is_dummy(ref.value)) {
      dummies.push_back({.ref = ref, .storage = operands[index].tensor.storage()});
    }
  }
  if (std::ranges::any_of(operands, &TracedOperand::is_fake) ||
      (!dummies.empty() && (real_values_.runs() == kMostPartialRuns ||
                            !real_values_.fill(dummies, runner_.spare_bytes())))) {
    runner_.refuse_dummies(op, operands);
  }
  runner_.trust_next_operands();
}

/// For tensors that outlive the capture, such as a loss that the step has appended to a list.
void Tracer::make_kept_tensors_real() {
  std::vector<DummyTensor> dummies;
  for (const Buffer& buffer : buffers_.all()) {
    if (buffer.kind != Buffer::Kind::kMade || !buffer.is_alive() || buffer.unpacked) {
      continue;
    }
    const bool is_placeholder = buffer.storages.size() > 1;
    if (!is_placeholder && !placeholders_.is_tainted(buffer.current)) {
      continue;
    }
    if (is_placeholder ||
        program_.ops[program_.values[buffer.current].producer].source.in_backward) {
      throw Refusal(format("a hook or retain_grad() keeps a tensor ({}) from backward, which "
                           "a program would not hand out",
                           program_.values[buffer.current].type_name),
                    "Copy it into a buffer of the model instead");
    }
    const c10::Storage storage(buffer.storages.back().lock());
    materialize_fake_storage(*storage.unsafeGetStorageImpl());
    const auto bytes = static_cast<std::int64_t>(storage.nbytes());
    dummies.push_back({.ref = {.value = buffer.current,
                               .meta = {.dtype = at::kByte, .sizes = {bytes}, .strides = {1}}},
                       .storage = storage});
  }
  if (!dummies.empty() && !real_values_.fill(dummies, runner_.spare_bytes())) {
    throw Refusal("it keeps a tensor that was not computed", "Capture it in full");
  }
}

void Tracer::record_writes(Op& op, TracedOperands operands) {
  for (const TracedOperand& operand : operands) {
    if (!operand.is_written || std::ranges::count(op.made, operand.buffer->current) > 0) {
      continue;
    }
    const Write write = buffers_.record_write(*operand.buffer, operand.tensor);
    op.writes.push_back(write);
    op.made.push_back(write.after);
    if (program_.counted_bytes(write.after) != program_.counted_bytes(write.before)) {
      op.cost.temporary_bytes -= program_.counted_bytes(write.after);
      plain_memory_.add(*operand.buffer,
                        program_.counted_bytes(write.after) - program_.counted_bytes(write.before));
    }
  }
}

void Tracer::record_results(Op& op, const OpInfo& info, std::span<const c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (is_literal(tensor)) {
      op.results.emplace_back();
      return;
    }
    require_plain(tensor, op.name() + " returns");
    Buffer* buffer = buffers_.find(tensor);
    if (buffer == nullptr) {
      buffer = &buffers_.add_made(tensor, info.only_allocates);
      buffer->forbid_access();
      op.made.push_back(buffer->current);
      op.cost.temporary_bytes -= program_.counted_bytes(buffer->current);
      plain_memory_.add(*buffer, program_.counted_bytes(buffer->current));
    }
    op.results.push_back({.value = buffer->current, .meta = TensorMeta::of(tensor)});
  });
  op.cost.temporary_bytes = std::max<std::int64_t>(op.cost.temporary_bytes, 0);
  plain_memory_.note_op(op.cost.temporary_bytes);
}

void Tracer::record_gradient(const at::Tensor& leaf, const at::Tensor& gradient) {
  // A zero_grad() or an update that follows would find no gradient, and leave no trace.
  if (!in_backward_) {
    throw Refusal("it calls backward() itself, and a program adds to .grad only as it ends",
                  "Use autograd.grad inside the step, or return the sum of the losses");
  }
  require_plain(gradient,
                format("the gradient of a parameter ({}) is", TensorMeta::of(leaf).type_name()));
  const at::Tensor dense = gradient._is_zerotensor() ? gradient.clone() : gradient;
  Buffer& buffer = buffers_.resolve(dense);
  const TensorRef ref{.value = buffers_.current_value(buffer, dense),
                      .meta = TensorMeta::of(dense)};
  Op op{.kind = AccumulateGrad{input_index(leaf)}, .has_side_effect = true};
  op.operands.push_back({.ref = ref, .device = dense.device()});
  if (inputs_with_gradient_.insert(op.grad_input()).second && dense.device() == program_.device) {
    plain_memory_.add_gradient(buffer, static_cast<std::int64_t>(dense.nbytes()),
                               dense.strides() == leaf.strides());
  }
  append(std::move(op), std::vector<TracedOperand>{{.tensor = dense, .buffer = &buffer}});
}

int Tracer::input_index(const at::Tensor& leaf) {
  const auto [entry, is_new] =
      input_indices_.emplace(leaf.unsafeGetTensorImpl(), input_buffers_.size());
  if (is_new) {
    Buffer& buffer = buffers_.resolve(leaf);
    buffer.external.reset();
    input_buffers_.push_back(&buffer);
    input_states_.add(leaf, /*is_rebased=*/false);
    program_.captured.push_back(CapturedTensor::of(leaf));
  }
  return entry->second;
}

void Tracer::append(Op op, TracedOperands operands) {
  op.source = sources_.source_of_op(function_, in_backward_);
  op.plain_bytes = plain_memory_.latest();
  runner_.note_recorded(op);
  placeholders_.note_recorded(op, operands);
  program_.ops.push_back(std::move(op));
}

/// The budget counts only the values on the program's device.
void Tracer::before_backward(const at::Tensor& loss) {
  in_backward_ = true;
  leaves_.add_leaves_of(loss, [&](const at::Tensor& leaf) {
    require_plain(leaf, "a parameter is");
    return buffers_.resolve(leaf).outlives_step();
  });
}

void Tracer::finish(std::vector<at::Tensor> outputs) {
  input_states_.check();
  rng_states_.finish();
  for (at::Tensor& output : outputs) {
    require_plain(output, "the step returns");
    program_.outputs.push_back({.value = buffers_.current_value(buffers_.resolve(output), output),
                                .meta = TensorMeta::of(output)});
    output.reset();
  }
  make_kept_tensors_real();
  for (std::size_t index = 0; index < input_buffers_.size(); ++index) {
    program_.inputs.push_back({.value = input_buffers_[index]->first,
                               .final_value = input_buffers_[index]->current,
                               .bumps_version = input_states_.version_moved(index)});
  }
  buffers_.classify_externals();
}

}  // namespace refleet::detail
