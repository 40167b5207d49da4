#include "compile/capture/stream_checks.h"

#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/format.h"
#include "base/refusal.h"
#include "ir/editing.h"

namespace refleet::detail {

StreamChecks::StreamChecks(c10::Device device) : device_(device) {
  if (!device.is_cpu()) {
    callers_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  }
}

void StreamChecks::before_op(std::span<const c10::IValue> arguments) const {
  if (!callers_ || !c10::GradMode::is_enabled() ||
      c10::impl::VirtualGuardImpl(device_.type()).getStream(device_) == callers_) {
    return;
  }
  // Autograd reaches into each gradient that it hands from one stream to another.
  for_each_tensor(arguments, [](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (tensor.requires_grad()) {
      throw Refusal(
          "it uses a tensor that needs a gradient on a side stream, and a capture cannot "
          "follow backward from stream to stream",
          "Keep that work on the step's stream, or detach the tensor before it");
    }
  });
}

void StreamChecks::absorb_record_stream(torch::jit::Stack& stack, Buffers& buffers) const {
  const c10::Stream stream = torch::jit::pop(stack).toStream();
  const at::Tensor tensor = torch::jit::pop(stack).toTensor();
  const Buffer* buffer = tensor.has_storage() ? buffers.find(tensor) : nullptr;
  if (stream == callers_ && (buffer == nullptr || buffer->outlives_step())) {
    throw Refusal(format("it takes over a tensor ({}) from another stream with record_stream, "
                         "and a program repeats neither that nor the wait for that stream",
                         TensorMeta::of(tensor).type_name()),
                  "Wait for the stream and call record_stream before the step");
  }
}

bool copies_to_host_in_background(const Op& op) {
  if (op.name() != "aten::_to_copy" || op.operands.empty() || op.operands[0].device.is_cpu()) {
    return false;
  }
  const c10::IValue& target = argument_named(op, "device");
  return target.isDevice() && target.toDevice().is_cpu() &&
         argument_named(op, "non_blocking").toBool();
}

}  // namespace refleet::detail
