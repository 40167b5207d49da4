#include "compile/capture/input_states.h"

#include <torch/csrc/autograd/variable.h>

#include "base/format.h"
#include "base/refusal.h"

namespace refleet::detail {
namespace {

std::int64_t version_of(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

at::Tensor gradient_of(const at::Tensor& tensor) {
  const auto* autograd_meta = torch::autograd::impl::get_autograd_meta(tensor);
  return autograd_meta == nullptr ? at::Tensor() : autograd_meta->grad_;
}

bool has_history(const at::Tensor& tensor) {
  return torch::autograd::impl::grad_fn_unsafe(tensor) != nullptr;
}

}  // namespace

bool InputStates::State::was_rebound() const {
  return !same_storage(tensor.storage(), data.storage()) ||
         TensorMeta::of(tensor) != TensorMeta::of(data);
}

bool InputStates::State::gained_history() const {
  return is_leaf && has_history(tensor);
}

InputStates::~InputStates() {
  for (State& state : states_) {
    at::Tensor& tensor = state.tensor;
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    if (state.was_rebound()) {
      impl.shallow_copy_from(state.data.getIntrusivePtr());
    }
    if (state.gained_history()) {
      impl.set_autograd_meta(nullptr);
    }
    if (state.is_leaf && tensor.requires_grad() != state.requires_grad) {
      tensor.set_requires_grad(state.requires_grad);
    }
    if (!gradient_of(tensor).is_same(state.gradient)) {
      tensor.mutable_grad() = state.gradient;
    }
    if (version_of(tensor) != state.version) {
      c10::VariableVersion(impl.version_counter()).set_version(state.version);
    }
  }
}

void InputStates::add(const at::Tensor& tensor, bool is_rebased) {
  states_.push_back({.tensor = tensor,
                     .data = tensor.tensor_data(),
                     .gradient = gradient_of(tensor),
                     .version = version_of(tensor),
                     .is_leaf = !has_history(tensor),
                     .requires_grad = tensor.requires_grad(),
                     .is_rebased = is_rebased});
  if (const at::Tensor& gradient = states_.back().gradient; gradient.has_storage()) {
    gradient_storages_.insert(gradient.storage().unsafeGetStorageImpl());
  }
}

bool InputStates::is_gradient(const at::Tensor& tensor) const {
  return gradient_storages_.contains(tensor.storage().unsafeGetStorageImpl());
}

void InputStates::check() const {
  for (const State& state : states_) {
    const auto refusal = [&](std::string_view change, std::string_view remedy) {
      return Refusal(format("it {} a tensor ({}) that outlives the step", change,
                            TensorMeta::of(state.data).type_name()),
                     remedy);
    };
    if (state.was_rebound()) {
      throw refusal("assigns to .data of, or reshapes in place,",
                    "Write into the tensor with copy_(), and reshape out of place");
    }
    if (!gradient_of(state.tensor).is_same(state.gradient)) {
      throw refusal("sets or clears .grad of", "Call zero_grad() outside the step");
    }
    if (state.is_rebased) {
      continue;
    }
    if (state.gained_history()) {
      throw refusal("writes a value that needs a gradient into", "Detach the value first");
    }
    if (state.tensor.requires_grad() != state.requires_grad) {
      throw refusal("changes requires_grad of", "Freeze and unfreeze weights outside the step");
    }
  }
}

bool InputStates::version_moved(std::size_t input) const {
  return version_of(states_[input].tensor) != states_[input].version;
}

}  // namespace refleet::detail
