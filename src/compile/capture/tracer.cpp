#include "compile/capture/tracer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "backend/backend.h"
#include "base/format.h"
#include "base/refusal.h"
#include "interop/tensor/fake_storage.h"
#include "interop/tensor/generators.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Larger frozen tensors stay unsealed, as other threads may be reading a data set or a teacher.
constexpr std::size_t kLargestSealedFrozenBytes = 64 << 10;

void require_plain(const at::Tensor& tensor, const std::string& role) {
  if (const char* kind = unusual_kind(tensor)) {
    throw Refusal(format("{} a {} tensor, and a program holds only plain dense ones", role, kind),
                  kind == std::string_view("sparse")
                      ? "Use dense tensors (for an embedding, sparse=False)"
                      : "Use plain tensors, with no tracing or forward-mode transform");
  }
}

void require_replayable(const Op& op, const OpInfo& traits,
                        std::span<const c10::IValue> arguments) {
  if (traits.is_collective) {
    throw Refusal(op.name() + " is a collective, which a capture would send once too often",
                  "Communicate outside the step");
  }
  if (traits.hides_state) {
    throw Refusal("cuDNN's recurrent layers keep a random state that a program cannot follow",
                  "Call the step under torch.backends.cudnn.flags(enabled=False)");
  }
  if (const c10::IValue* argument = find_opaque_argument(arguments)) {
    throw Refusal(format("{} takes an argument ({}) whose contents cannot be followed", op.name(),
                         argument->tagKind()),
                  "Pass the op tensors and plain values only");
  }
}

bool holds_only_tensors(const c10::IValue& result) {
  return result.isTensor() || result.isTensorList() || result.isNone();
}

std::span<const c10::IValue> last(const torch::jit::Stack& stack, std::size_t count) {
  return std::span(stack).last(count);
}

/// Zero for memory that the host cannot read.
std::size_t checksum(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return tensor.is_cpu() ? std::hash<std::string_view>()(
                               {static_cast<const char*>(storage.data()), storage.nbytes()})
                         : 0;
}

}  // namespace

Tracer::Tracer(Program& program, const StepFunction& function, MemoryMeter& meter,
               const std::set<int>& keep_real, const Program* earlier, std::int64_t large_bytes)
    : program_(program),
      function_(function),
      meter_(meter),
      settings_(current_kernel_settings(program.device.type())),
      buffers_(program),
      rng_states_(program),
      dry_run_(earlier),
      shape_inference_(program, large_bytes, /*is_timed=*/earlier == nullptr),
      placeholders_(program, buffers_, keep_real, dry_run_, shape_inference_),
      leaves_(function, [this](const at::Tensor& leaf, const at::Tensor& gradient) {
        noting_refusal([&] { record_gradient(leaf, gradient); });
      }) {
  rng_states_.watch(default_generator(c10::kCPU));
  rng_states_.watch(default_generator(program.device));
}

template <typename Action>
void Tracer::noting_refusal(const Action& action) {
  try {
    action();
  } catch (const Refusal& refusal) {
    if (!refusal_) {
      refusal_ = refusal.at(function_.location());
    }
    throw;
  }
}

void Tracer::add_input(const at::Tensor& tensor, bool is_rebased) {
  const bool sealed = is_rebased || tensor.requires_grad() ||
                      tensor.storage().nbytes() <= kLargestSealedFrozenBytes;
  input_indices_.emplace(tensor.unsafeGetTensorImpl(), input_buffers_.size());
  input_buffers_.push_back(&buffers_.add_input(tensor, sealed));
  input_states_.add(tensor, is_rebased);
  leaves_.add_outside(tensor);
}

const OpInfo& Tracer::traits_of(const c10::OperatorHandle& handle) {
  return traits_.try_emplace(handle, handle).first->second;
}

void Tracer::observe(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                     torch::jit::Stack& stack) {
  const OpInfo& traits = traits_of(handle);
  noting_refusal([&] {
    streams_.before_op(last(stack, handle.schema().arguments().size()));
    if (traits.is_marker && has_fact(handle.schema().name(), OpFact::kRecordsStream)) {
      streams_.absorb_record_stream(stack, buffers_);
    } else if (traits.is_marker) {
      handle.redispatchBoxed(keys, &stack);
    } else if (traits.only_views) {
      run_view(handle, keys, stack);
    } else {
      record(handle, keys, stack);
    }
  });
}

Buffer& Tracer::meet(const at::Tensor& tensor) {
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
    leaves_.meet(tensor);
  }
  return buffer;
}

/// A view leaves no op, since each use records its own geometry. Only growth is a write.
void Tracer::run_view(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                      torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const at::Tensor base = last(stack, schema.arguments().size())[0].toTensor();
  if (is_literal(base)) {
    handle.redispatchBoxed(keys, &stack);
    return;
  }
  require_plain(base, schema.name() + " takes");
  if (traits_of(handle).lifts_constant && buffers_.find(base) == nullptr) {
    buffers_.add_constant(base);
  }
  const Buffer& buffer = meet(base);
  if (has_fact(schema.name(), OpFact::kResizes)) {
    record(handle, keys, stack);
    return;
  }
  Buffers::set_sealed(buffer, false);
  const auto reseal = c10::make_scope_exit([&] { Buffers::set_sealed(buffer, true); });
  handle.redispatchBoxed(keys, &stack);
  for_each_tensor(last(stack, schema.returns().size()),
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

std::vector<Tracer::Met> Tracer::read_operands(Op& op, const OpInfo& traits,
                                               std::span<const c10::IValue> arguments) {
  std::vector<Met> met;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int position, int element) {
    if (is_literal(tensor)) {
      return;
    }
    require_plain(tensor, op.name() + " takes");
    ValueId value = kNone;
    if (!traits.ignores_data) {
      Buffer& buffer = meet(tensor);
      buffers_.absorb_host_writes(buffer, tensor);
      value = buffer.current;
      met.push_back({.tensor = tensor,
                     .buffer = &buffer,
                     .written = writes_argument(op.call().handle, arguments, position)});
    }
    add_operand(op, tensor, position, element, value);
  });
  keep_literals(op, arguments);
  return met;
}

void Tracer::record(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack) {
  const OpInfo& traits = traits_of(handle);
  const auto arguments = last(stack, handle.schema().arguments().size());
  Op op{.kind = Call(handle), .has_side_effect = traits.is_custom};
  require_replayable(op, traits, arguments);
  if (current_kernel_settings(program_.device.type()) != settings_) {
    throw Refusal(
        "it changes a process-wide setting of the kernels, such as the thread count, the default "
        "dtype, a precision or a backend's flags",
        "Set that around the call of the step");
  }
  const std::vector<Met> operands = read_operands(op, traits, arguments);
  op.has_side_effect = op.has_side_effect || copies_to_host_in_background(op);
  if (traits.is_custom) {
    shape_inference_.require_real_operands(op);
  }
  const bool shapes_vary = traits.is_custom || shapes_depend_on_values(handle, arguments);
  const c10::Device device = device_of_call(arguments);

  for (const Met& operand : operands) {
    Buffers::set_sealed(*operand.buffer, false);
  }
  const auto reseal = c10::make_scope_exit([&] {
    for (const Met& operand : operands) {
      Buffers::set_sealed(*operand.buffer, true);
    }
  });
  const std::vector<std::size_t> checksums = protect(operands, traits);
  op.call().mode = OpMode::current(device.type(), keys);
  plain_memory_.sweep();
  if (!shape_inference_.sketch(op, stack) &&
      (!reads_stand_ins(operands) || !dry_run_.skip(op, stack))) {
    shape_inference_.require_safe_operands(op);
    run(op, operands, device, keys, stack);
  }
  meter_.look();

  require_declared_writes(op, operands, checksums);
  const auto results = last(stack, handle.schema().returns().size());
  record_writes(op, operands);
  record_results(op, traits, results);
  const bool leaks_values =
      !std::ranges::all_of(results, holds_only_tensors) && !op.has(OpFact::kFusedAttention);
  if (!traits.ignores_data && (shapes_vary || leaks_values)) {
    op.guard = describe_outcome(results);
  }
  if (traits.is_custom) {
    program_.custom_ops.try_emplace(op.name(), handle);
  }
  // Whatever else makes nothing, such as a view in disguise, is needed only if it is a check.
  if (!op.made.empty() || op.guard || op.rng() || results.empty()) {
    append(std::move(op), operands);
  }
}

/// Returns a checksum of each operand if the op's schema may hide a write.
std::vector<std::size_t> Tracer::protect(const std::vector<Met>& operands, const OpInfo& traits) {
  std::vector<std::size_t> checksums;
  for (const Met& operand : operands) {
    if (operand.written && operand.buffer->kind == Buffer::Kind::kConstant &&
        !operand.tensor.storage().resizable()) {
      throw Refusal("it writes into a tensor that borrows its memory, as from_numpy() gives",
                    "Clone the tensor first");
    }
    // On a device there is no checksum to tell, and no room for a copy of every weight.
    const bool is_suspect =
        traits.is_custom && !operand.tensor.is_cpu() && !operand.tensor.requires_grad();
    if (operand.written || is_suspect || (traits.is_custom && operand.tensor.is_cpu())) {
      Buffers::back_up(*operand.buffer);
    }
    operand.buffer->may_differ = operand.buffer->may_differ || operand.written || is_suspect;
    if (traits.is_custom) {
      checksums.push_back(checksum(operand.tensor));
    }
  }
  return checksums;
}

void Tracer::require_declared_writes(const Op& op, const std::vector<Met>& operands,
                                     const std::vector<std::size_t>& checksums) {
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    const Met& operand = operands[index];
    const auto declares_it = [&](const Met& other) {
      return other.written && other.buffer == operand.buffer;
    };
    if (std::ranges::none_of(operands, declares_it) &&
        checksums[index] != checksum(operand.tensor)) {
      operand.buffer->may_differ = true;
      throw Refusal(op.name() + " writes an argument that its schema does not mark as written",
                    "Declare the write in the op's schema (mutates_args)");
    }
  }
  for (const Met& operand : operands) {
    if (!checksums.empty() && operand.tensor.requires_grad() && !operand.buffer->may_differ &&
        operand.tensor.storage().resizable()) {
      operand.buffer->backup = {};
    }
  }
}

/// A device's first call of a kernel loads it, tries algorithms and allocates workspaces that stay.
/// No later call pays that time or memory, so it goes to a run that leaves no trace.
void Tracer::warm_up(const Op& op, const std::vector<Met>& operands, const at::Generator& generator,
                     c10::DispatchKeySet keys) {
  torch::jit::Stack stack = bind_operands(op, [&](const Operand& operand) {
    const Met& met = operands[&operand - op.operands.data()];
    const KernelScope kernels;
    return met.written ? make_tensor(clone_storage(met.tensor.storage()), operand.ref.meta)
                       : met.tensor;
  });
  const at::Generator before = generator.defined() ? copy_of(generator) : at::Generator();
  op.call().handle.redispatchBoxed(keys, &stack);
  if (before.defined()) {
    assign_state(generator, before);
  }
}

/// Hollow operands get zeros for as long as the op runs, unless it is a view in disguise.
void Tracer::run(Op& op, const std::vector<Met>& operands, c10::Device device,
                 c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const bool is_view = op.has(OpFact::kUndeclaredView);
  std::vector<c10::StorageImpl*> filled;
  for (const Met& operand : operands) {
    c10::StorageImpl* storage = operand.tensor.storage().unsafeGetStorageImpl();
    if (!is_view && has_sketched() && materialize_fake_storage(*storage)) {
      filled.push_back(storage);
    }
  }
  run_measured(op, operands, device, keys, stack);
  for (c10::StorageImpl* storage : filled) {
    turn_into_fake_storage(*storage);
  }
}

void Tracer::run_measured(Op& op, const std::vector<Met>& operands, c10::Device device,
                          c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  const OpInfo& traits = traits_of(op.call().handle);
  at::Generator generator;
  if (traits.may_use_rng && !device.is_meta() &&
      !has_dropout_off(op.call().handle, op.call().arguments)) {
    const int position = traits.generator_argument;
    const bool is_named = position != kNone && op.call().arguments[position].isGenerator();
    generator = is_named ? op.call().arguments[position].toGenerator() : default_generator(device);
    op.call().rng = rng_states_.before_op(generator);
    op.call().rng->argument = position;
  }
  if (!device.is_cpu() && !traits.is_custom && !traits.ignores_data) {
    warm_up(op, operands, generator, keys);
  }
  meter_.take_recent_peak();
  const std::int64_t live_before = meter_.live();
  // The device is still busy with the first run, so the time leaves out the host's.
  const c10::Device timed = device.is_meta() ? c10::kCPU : device;
  op.cost.seconds =
      backend_for(timed).time(timed, [&] { op.call().handle.redispatchBoxed(keys, &stack); });
  // Results are taken off as they are recorded.
  op.cost.temporary_bytes = meter_.take_recent_peak() - live_before;
  if (op.rng()) {
    rng_states_.after_op(generator, *op.call().rng);
  }
}

bool Tracer::reads_stand_ins(const std::vector<Met>& operands) const {
  return std::ranges::any_of(operands, [&](const Met& operand) {
    return Buffers::is_stand_in(*operand.buffer, operand.tensor) ||
           placeholders_.is_tainted(operand.buffer->current);
  });
}

void Tracer::record_writes(Op& op, const std::vector<Met>& operands) {
  for (const Met& operand : operands) {
    if (!operand.written || std::ranges::count(op.made, operand.buffer->current) > 0) {
      continue;
    }
    const Write write = buffers_.record_write(*operand.buffer, operand.tensor);
    op.writes.push_back(write);
    op.made.push_back(write.after);
    if (counted_bytes(write.after) != counted_bytes(write.before)) {
      op.cost.temporary_bytes -= counted_bytes(write.after);
      plain_memory_.add(*operand.buffer, counted_bytes(write.after) - counted_bytes(write.before));
    }
  }
}

void Tracer::record_results(Op& op, const OpInfo& traits, std::span<const c10::IValue> results) {
  for_each_tensor(results, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (is_literal(tensor)) {
      op.results.emplace_back();
      return;
    }
    require_plain(tensor, op.name() + " returns");
    Buffer* buffer = buffers_.find(tensor);
    if (buffer == nullptr) {
      buffer = &buffers_.add_made(tensor, traits.only_allocates);
      Buffers::set_sealed(*buffer, true);
      op.made.push_back(buffer->current);
      op.cost.temporary_bytes -= counted_bytes(buffer->current);
      plain_memory_.add(*buffer, counted_bytes(buffer->current));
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
  buffers_.absorb_host_writes(buffer, dense);
  Op op{.kind = AccumulateGrad{input_index(leaf)}, .has_side_effect = true};
  op.operands.push_back(
      {.ref = {.value = buffer.current, .meta = TensorMeta::of(dense)}, .device = dense.device()});
  if (has_gradient_.insert(op.grad_input()).second && dense.device() == program_.device) {
    plain_memory_.add_gradient(buffer, static_cast<std::int64_t>(dense.nbytes()),
                               dense.strides() == leaf.strides());
  }
  append(std::move(op), {{.tensor = dense, .buffer = &buffer}});
}

int Tracer::input_index(const at::Tensor& leaf) {
  const auto [entry, is_new] =
      input_indices_.emplace(leaf.unsafeGetTensorImpl(), input_buffers_.size());
  if (is_new) {
    Buffer& buffer = buffers_.resolve(leaf);
    buffer.found_as.reset();
    input_buffers_.push_back(&buffer);
    input_states_.add(leaf, /*is_rebased=*/false);
    program_.captured.push_back(CapturedTensor::of(leaf));
  }
  return entry->second;
}

void Tracer::append(Op op, const std::vector<Met>& operands) {
  op.source.in_backward = in_backward_;
  op.plain_bytes = plain_memory_.latest();
  op.source.module = function_.module();
  marks_.stamp(op);
  op.source.location = function_.location();
  if (const auto node = torch::autograd::get_current_node(); node && op.source.location.empty()) {
    op.source.location = node->name();
  }
  shape_inference_.follow(op);
  dry_run_.follow(op);
  program_.ops.push_back(std::move(op));
  std::vector<int> placeholders;
  for (const Met& operand : operands) {
    if (Buffers::is_stand_in(*operand.buffer, operand.tensor)) {
      placeholders.push_back(operand.buffer->id);
    }
  }
  placeholders_.note_op(std::move(placeholders));
}

std::int64_t Tracer::counted_bytes(ValueId value) const {
  return program_.values[value].device == program_.device ? program_.values[value].bytes : 0;
}

void Tracer::before_backward(const at::Tensor& loss) {
  in_backward_ = true;
  leaves_.meet_leaves_of(loss, [&](const at::Tensor& leaf) {
    require_plain(leaf, "a parameter is");
    return buffers_.resolve(leaf).outlives_step();
  });
}

void Tracer::finish(std::vector<at::Tensor> outputs) {
  input_states_.check();
  rng_states_.finish();
  for (at::Tensor& output : outputs) {
    require_plain(output, "the step returns");
    Buffer& buffer = buffers_.resolve(output);
    buffers_.absorb_host_writes(buffer, output);
    program_.outputs.push_back({.value = buffer.current, .meta = TensorMeta::of(output)});
    output.reset();
  }
  for (const Buffer& buffer : buffers_.all()) {
    if (buffer.kind == Buffer::Kind::kMade && Buffers::is_alive(buffer) && !buffer.unpacked &&
        (buffer.storages.size() > 1 || placeholders_.is_tainted(buffer.current))) {
      const Value& value = program_.values[buffer.current];
      throw Refusal(format("a hook or retain_grad() keeps a tensor ({}) from backward, which "
                           "a program would not hand out",
                           value.type_name),
                    "Copy it into a buffer of the model instead");
    }
  }
  for (std::size_t index = 0; index < input_buffers_.size(); ++index) {
    program_.inputs.push_back({.value = input_buffers_[index]->first,
                               .final_value = input_buffers_[index]->current,
                               .bumps_version = input_states_.version_moved(index)});
  }
  buffers_.sort_out_found();
}

}  // namespace refleet::detail
