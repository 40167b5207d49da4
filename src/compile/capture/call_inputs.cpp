#include "compile/capture/call_inputs.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <cstdint>
#include <cstring>
#include <unordered_map>

#include "base/format.h"
#include "base/refusal.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {
namespace {

void require_usable(const at::Tensor& argument, std::size_t position) {
  if (const char* kind = unusual_kind(argument)) {
    throw Refusal(format("tensor {} of its arguments is a {} tensor", position, kind),
                  "Pass a dense torch.Tensor")
        .at({});
  }
  if (!argument.is_leaf()) {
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
    // Removing a hook empties its slot, so both a new and a removed one change this sum.
    for (const auto& hook : *autograd_meta->cpp_hooks_list_) {
      count += hook ? 1 : 2;
    }
  }
  if (const auto accumulator = autograd_meta->grad_accumulator_.lock()) {
    count += std::ssize(accumulator->pre_hooks()) + std::ssize(accumulator->post_hooks());
  }
  return count;
}

}  // namespace

CallInputs::CallInputs(const StepCall& call) {
  std::unordered_map<const c10::TensorImpl*, int> places;
  const auto add = [&](const at::Tensor& tensor, bool as_window) {
    const auto [place, is_new] = places.emplace(tensor.unsafeGetTensorImpl(), tensors.size());
    if (is_new) {
      originals.push_back(tensor);
      tensors.push_back(as_window ? rebase(tensor) : tensor);
      device = device.is_cpu() ? tensor.device() : device;
    }
    listed.push_back(place->second);
    return place->second;
  };
  for (const at::Tensor& tensor : call.state) {
    // An unusual one is refused only if an op takes it.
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
  std::string bytes(numbers.size() * sizeof(std::int64_t), '\0');
  std::memcpy(bytes.data(), numbers.data(), bytes.size());
  return bytes;
}

}  // namespace refleet::detail
