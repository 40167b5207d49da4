#include "compile/capture/capture_checks.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <string_view>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/tensor/storage_checksum.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Zero for memory that the host cannot read.
std::size_t storage_checksum(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  return tensor.is_cpu() ? std::hash<std::string_view>()(
                               {static_cast<const char*>(storage.data()), storage.nbytes()})
                         : 0;
}

}  // namespace

std::optional<c10::Stream> current_stream_of(c10::Device device) {
  return device.is_cpu() ? std::optional<c10::Stream>()
                         : c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

void require_plain(const at::Tensor& tensor, std::string_view subject, std::string_view verb) {
  if (const char* kind = unusual_kind(tensor)) {
    throw Refusal(
        format("{} {} a {} tensor, and a program holds only plain dense ones", subject, verb, kind),
        kind == std::string_view("sparse")
            ? "Use dense tensors (for an embedding, sparse=False)"
            : "Use plain tensors, with no tracing or forward-mode transform");
  }
}

void require_no_borrowed_write(TracedOperands operands) {
  for (const auto& [tensor, buffer, is_written] : operands) {
    if (is_written && buffer->kind == Buffer::Kind::kConstant && !tensor.storage().resizable()) {
      throw Refusal("it writes into a tensor that borrows its memory, as from_numpy() gives",
                    "Clone the tensor first");
    }
  }
}

std::vector<std::size_t> back_up_operands(const OpInfo& info, TracedOperands operands) {
  std::vector<std::size_t> checksums;
  for (const auto& [tensor, buffer, is_written] : operands) {
    // A device gives no checksum, so assume that a custom op writes its operands there. Weights are
    // the exception, since a copy of each would take too much memory.
    const bool may_be_written =
        is_written || (info.is_custom && !tensor.is_cpu() && !tensor.requires_grad());
    if (may_be_written || (info.is_custom && tensor.is_cpu())) {
      buffer->back_up();
    }
    buffer->needs_restoring |= may_be_written;
    if (info.is_custom) {
      checksums.push_back(storage_checksum(tensor));
    }
  }
  return checksums;
}

void require_declared_writes(const Op& op, TracedOperands operands,
                             std::span<const std::size_t> checksums) {
  for (std::size_t index = 0; index < checksums.size(); ++index) {
    const TracedOperand& operand = operands[index];
    const auto declares_it = [&](const TracedOperand& other) {
      return other.is_written && other.buffer == operand.buffer;
    };
    if (std::ranges::none_of(operands, declares_it) &&
        checksums[index] != storage_checksum(operand.tensor)) {
      operand.buffer->needs_restoring = true;
      throw Refusal(op.name() + " writes an argument that its schema does not mark as written",
                    "Declare the write in the op's schema (mutates_args)");
    }
  }
  // Free the copies of weights that turned out unchanged.
  for (const auto& [tensor, buffer, is_written] : operands.first(checksums.size())) {
    if (tensor.requires_grad() && !buffer->needs_restoring && tensor.storage().resizable()) {
      buffer->backup = {};
    }
  }
}

CaptureChecks::CaptureChecks(c10::Device device)
    : device_(device),
      settings_(current_kernel_settings(device.type())),
      callers_stream_(current_stream_of(device)) {}

void CaptureChecks::require_replayable(const Op& op, const OpInfo& info,
                                       std::span<const c10::IValue> arguments) const {
  if (info.is_collective) {
    throw Refusal(op.name() + " is a collective, which a capture would send once too often",
                  "Communicate outside the step");
  }
  if (info.hides_state) {
    throw Refusal("cuDNN's recurrent layers keep a random state that a program cannot follow",
                  "Call the step under torch.backends.cudnn.flags(enabled=False)");
  }
  if (const c10::IValue* argument = find_opaque_argument(arguments)) {
    throw Refusal(format("{} takes an argument ({}) whose contents cannot be followed", op.name(),
                         argument->tagKind()),
                  "Pass the op tensors and plain values only");
  }
  if (current_kernel_settings(device_.type()) != settings_) {
    throw Refusal(
        "it changes a process-wide setting of the kernels, such as the thread count, the default "
        "dtype, a precision or a backend's flags",
        "Set that around the call of the step");
  }
}

void CaptureChecks::require_callers_stream(std::span<const c10::IValue> arguments) const {
  if (!c10::GradMode::is_enabled() || current_stream_of(device_) == callers_stream_) {
    return;
  }
  // Autograd asks for the data pointer of each gradient that it hands from one stream to another.
  for_each_tensor(arguments, [](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (tensor.requires_grad()) {
      throw Refusal(
          "it uses a tensor that needs a gradient on a side stream, and a capture cannot "
          "follow backward from stream to stream",
          "Keep that work on the step's stream, or detach the tensor before it");
    }
  });
}

void CaptureChecks::skip_record_stream(torch::jit::Stack& stack, Buffers& buffers) const {
  const c10::Stream stream = torch::jit::pop(stack).toStream();
  const at::Tensor tensor = torch::jit::pop(stack).toTensor();
  const Buffer* buffer = tensor.has_storage() ? buffers.find(tensor) : nullptr;
  if (stream == callers_stream_ && (buffer == nullptr || buffer->outlives_step())) {
    throw Refusal(format("it takes over a tensor ({}) from another stream with record_stream, "
                         "and a program repeats neither that nor the wait for that stream",
                         TensorMeta::of(tensor).type_name()),
                  "Wait for the stream and call record_stream before the step");
  }
}

HostWriteCheck::State HostWriteCheck::state_of(const Buffer& buffer) {
  constexpr std::int64_t kLargestSummedBytes = 64 << 10;
  const auto bytes = static_cast<std::int64_t>(buffer.held.nbytes());
  return bytes <= kLargestSummedBytes
             ? State{.checksum = checksum_of(*buffer.held.unsafeGetStorageImpl(), {.end = bytes})}
             : State{.is_resizable = buffer.held.resizable()};
}

void HostWriteCheck::note_read(const Buffer& buffer) {
  if (buffer.outlives_step() && buffer.held.device().is_cpu() && !states_.contains(&buffer) &&
      block_address(*buffer.held.unsafeGetStorageImpl()) != nullptr) {
    states_.emplace(&buffer, state_of(buffer));
  }
}

void HostWriteCheck::require_no_writes(const Program& program) const {
  for (const auto& [buffer, state] : states_) {
    if (buffer->held.use_count() > 1 && state_of(*buffer) != state) {
      throw Refusal(format("it reaches into a tensor ({}) without an op after an op has read it",
                           program.values[buffer->first].type_name),
                    "Write into it with copy_(), use a new array each time");
    }
  }
}

}  // namespace refleet::detail
