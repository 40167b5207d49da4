#include "compile/capture/call_inputs.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <ranges>
#include <unordered_map>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/autograd/nodes.h"

namespace refleet::detail {
namespace {

void require_usable(const at::Tensor& argument, std::size_t position) {
  if (const char* kind = unusual_kind(argument)) {
    throw Refusal(format("tensor {} of its arguments is a {} tensor", position, kind),
                  "Pass a dense torch.Tensor")
        .at({});
  }
  if (!argument.is_leaf() && c10::GradMode::is_enabled()) {
    throw Refusal(format("tensor {} of its arguments has an autograd history, ending in {}",
                         position, argument.grad_fn()->name()),
                  "Compute it inside the step, or detach it")
        .at({});
  }
}

std::int64_t count_hooks(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* autograd_meta =
      torch::autograd::impl::get_autograd_meta(tensor);
  if (autograd_meta == nullptr) {
    return 0;
  }
  std::int64_t count =
      std::ssize(autograd_meta->hooks_) + (autograd_meta->post_acc_grad_hooks_ ? 1 : 0);
  if (autograd_meta->cpp_hooks_list_) {
    // Removing a hook leaves an empty entry, so both a new and a removed one change this sum.
    for (const auto& hook : *autograd_meta->cpp_hooks_list_) {
      count += hook ? 1 : 2;
    }
  }
  if (const auto accumulator = autograd_meta->grad_accumulator_.lock()) {
    count += count_user_hooks(*accumulator);
  }
  return count;
}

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

CallInputs::CallInputs(const StepCall& call) {
  std::unordered_map<const c10::TensorImpl*, int> places;
  const auto add = [&](const at::Tensor& tensor, bool rebases) {
    const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), tensors.size());
    if (is_new) {
      originals.push_back(tensor);
      tensors.push_back(rebases ? rebase(tensor) : tensor);
      device = device.is_cpu() ? tensor.device() : device;
    }
    listed.push_back(place->second);
    return place->second;
  };
  for (const at::Tensor& tensor : call.state) {
    // A sparse or otherwise unusual tensor is refused only if an op takes it.
    if (tensor.defined() && unusual_kind(tensor) == nullptr) {
      add(tensor, false);
    }
  }
  for (const at::Tensor& tensor : call.arguments) {
    require_usable(tensor, arguments.size());
    arguments.push_back(add(tensor, !tensor.requires_grad()));
  }
}

std::string CallInputs::describe() const {
  std::vector<std::int64_t> numbers(listed.begin(), listed.end());
  std::unordered_map<const c10::StorageImpl*, std::int64_t> storages;
  for (const at::Tensor& tensor : tensors) {
    const c10::Storage& storage = tensor.storage();
    numbers.insert(numbers.end(),
                   {storages.emplace(storage.unsafeGetStorageImpl(), storages.size()).first->second,
                    static_cast<std::int64_t>(storage.nbytes()),
                    static_cast<std::int64_t>(tensor.scalar_type()),
                    static_cast<std::int64_t>(tensor.key_set().raw_repr()), tensor.device().index(),
                    tensor.requires_grad() ? 1 : 0,
                    torch::autograd::impl::grad_fn_unsafe(tensor) == nullptr ? 1 : 0,
                    count_hooks(tensor), tensor.storage_offset(), tensor.dim()});
    numbers.insert(numbers.end(), tensor.sizes().begin(), tensor.sizes().end());
    numbers.insert(numbers.end(), tensor.strides().begin(), tensor.strides().end());
  }
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(std::int64_t)};
}

std::optional<std::vector<at::Tensor>> CallInputs::bind(const Program& program) const {
  std::vector<at::Tensor> inputs = tensors;
  for (const CapturedTensor& captured : program.captured) {
    inputs.push_back(captured.lock());
    if (!inputs.back().defined()) {
      return std::nullopt;
    }
  }
  return inputs;
}

void CallInputs::require_separate_writes(const Program& program,
                                         std::span<const at::Tensor> inputs) const {
  for (std::size_t written = 0; written < inputs.size(); ++written) {
    if (program.inputs[written].final_value == program.inputs[written].value) {
      continue;
    }
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if ((is_rebased(written) || is_rebased(other)) &&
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

void CallInputs::update_originals(const Program& program,
                                  std::span<const at::Tensor> inputs) const {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const at::Tensor& original = is_rebased(index) ? originals[index] : inputs[index];
    if (program.inputs[index].bumps_version && !original.is_inference()) {
      original.unsafeGetTensorImpl()->bump_version();
    }
    // The step called requires_grad_() on its argument.
    if (is_rebased(index) && inputs[index].grad().defined()) {
      original.set_requires_grad(true);
      original.mutable_grad() = inputs[index].grad();
    }
  }
}

}  // namespace refleet::detail
