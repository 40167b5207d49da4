#include "compile/binding.h"

#include <algorithm>
#include <functional>
#include <ranges>
#include <span>

#include "base/format.h"
#include "base/refusal.h"

namespace refleet::detail {
namespace {

bool overlap(const c10::Storage& left, const c10::Storage& right) {
  const auto bytes = [](const c10::Storage& storage) {
    return std::span(static_cast<const char*>(storage.data()), storage.nbytes());
  };
  const auto starts_before_end_of = [&](const c10::Storage& one, const c10::Storage& other) {
    return std::less()(bytes(one).data(), std::to_address(bytes(other).end()));
  };
  return !same_storage(left, right) && left.device() == right.device() &&
         starts_before_end_of(left, right) && starts_before_end_of(right, left);
}

}  // namespace

std::optional<std::vector<at::Tensor>> bind_inputs(const Program& program, const CallInputs& call) {
  if (!std::ranges::all_of(std::views::values(program.custom_ops), &CustomOp::is_still_defined)) {
    return std::nullopt;
  }
  std::vector<at::Tensor> inputs = call.tensors;
  for (const CapturedTensor& captured : program.captured) {
    inputs.push_back(captured.lock());
    if (!inputs.back().defined()) {
      return std::nullopt;
    }
  }
  return inputs;
}

void require_separate_writes(const Program& program, const CallInputs& call,
                             const std::vector<at::Tensor>& inputs) {
  for (std::size_t written = 0; written < inputs.size(); ++written) {
    if (program.inputs[written].final_value == program.inputs[written].value) {
      continue;
    }
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if ((call.is_rebased(written) || call.is_rebased(other)) &&
          overlap(inputs[written].storage(), inputs[other].storage())) {
        throw Refusal(format("it writes in place into a tensor ({}) that shares memory with "
                             "another of its inputs",
                             TensorMeta::of(inputs[written]).type_name()),
                      "Pass a clone of the argument")
            .at({});
      }
    }
  }
}

void update_originals(const Program& program, const CallInputs& call,
                      const std::vector<at::Tensor>& inputs) {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& original = call.is_rebased(index) ? call.originals[index] : inputs[index];
    if (program.inputs[index].bumps_version && !original.is_inference()) {
      original.unsafeGetTensorImpl()->bump_version();
    }
    // The step called requires_grad_() on its argument.
    if (call.is_rebased(index) && inputs[index].grad().defined()) {
      original.set_requires_grad(true);
      original.mutable_grad() = inputs[index].grad();
    }
  }
}

}  // namespace refleet::detail
