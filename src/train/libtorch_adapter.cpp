#include "train/libtorch_adapter.h"

#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <refleet/optimizers.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <stdexcept>
#include <string_view>
#include <tuple>
#include <typeinfo>
#include <utility>

#include "train/update/layerwise.h"

namespace refleet::detail {
namespace {

namespace optim = torch::optim;

/// Returns 0 for custom options that do not implement get_lr().
double rate_of(const optim::OptimizerParamGroup& group) {
  try {
    return group.options().get_lr();
  } catch (const c10::Error&) {
    return 0;
  }
}

template <typename Options>
void read_adam(const optim::OptimizerOptions& options, ParameterGroup& group) {
  if (const auto* adam = dynamic_cast<const Options*>(&options)) {
    std::tie(group.beta1, group.beta2) = adam->betas();
    group.eps = adam->eps();
    group.weight_decay = adam->weight_decay();
    group.unusual_setting = adam->amsgrad() ? "amsgrad" : "";
  }
}

void read_sgd(const optim::OptimizerOptions& options, ParameterGroup& group) {
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) {
    group.momentum = sgd->momentum();
    group.nesterov = sgd->nesterov();
    group.weight_decay = sgd->weight_decay();
    group.unusual_setting = sgd->dampening() != 0 ? "dampening" : "";
  }
}

/// Nothing for a class of state that we do not know.
std::vector<at::Tensor> tensors_in(const optim::OptimizerParamState& state) {
  if (const auto* sgd = dynamic_cast<const optim::SGDParamState*>(&state)) {
    return {sgd->momentum_buffer()};
  }
  if (const auto* adam = dynamic_cast<const optim::AdamParamState*>(&state)) {
    return {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
  }
  if (const auto* adamw = dynamic_cast<const optim::AdamWParamState*>(&state)) {
    return {adamw->exp_avg(), adamw->exp_avg_sq(), adamw->max_exp_avg_sq()};
  }
  if (const auto* rmsprop = dynamic_cast<const optim::RMSpropParamState*>(&state)) {
    return {rmsprop->square_avg(), rmsprop->momentum_buffer(), rmsprop->grad_avg()};
  }
  if (const auto* adagrad = dynamic_cast<const optim::AdagradParamState*>(&state)) {
    return {adagrad->sum()};
  }
  return layerwise_tensors_in(state);
}

template <typename Type, typename Options>
void copy_if_it_is(const optim::Optimizer& original,
                   const std::vector<optim::OptimizerParamGroup>& groups,
                   std::shared_ptr<optim::Optimizer>& copy) {
  if (typeid(original) == typeid(Type)) {
    copy = std::make_shared<Type>(groups, dynamic_cast<const Options&>(original.defaults()));
  }
}

/// "torch::nn::LinearImpl" gives "Linear". Template arguments go too, as they may name other
/// modules.
std::string class_name_of(const torch::nn::Module& module) {
  constexpr std::string_view kSuffix = "Impl";
  std::string name = module.name().substr(0, module.name().find('<'));
  name.erase(0, name.rfind(':') + 1);
  return name.ends_with(kSuffix) ? name.substr(0, name.size() - kSuffix.size()) : name;
}

void collect(const torch::nn::Module& module, const std::string& prefix, bool buffers,
             std::vector<NamedTensor>& found) {
  for (const auto& item :
       buffers ? module.named_buffers(/*recurse=*/false) : module.named_parameters(false)) {
    if (item.value().defined()) {
      found.push_back({.name = prefix + item.key(),
                       .tensor = item.value(),
                       .module_class = class_name_of(module)});
    }
  }
  for (const auto& child : module.named_children()) {
    collect(*child.value(), prefix + child.key() + '.', buffers, found);
  }
}

}  // namespace

std::vector<NamedTensor> tensors_of(const Models& models, bool buffers) {
  std::vector<NamedTensor> found;
  for (int number = 0; const auto& module : models.modules()) {
    if (!module) {
      throw std::invalid_argument("the model is a null pointer; pass a module");
    }
    collect(*module, models.modules().size() > 1 ? std::to_string(number++) + '.' : "", buffers,
            found);
  }
  return found;
}

optim::Optimizer& LibTorchAdapter::optimizer() {
  if (wrapper_ == nullptr) {
    return *optimizer_;
  }
  std::vector<optim::OptimizerParamGroup>& ours = optimizer_->param_groups();
  std::vector<optim::OptimizerParamGroup>& visible = wrapper_->param_groups();
  // A scheduler may have been given the wrapped optimizer before it was wrapped.
  for (std::size_t index = 0; index < synced_rates_.size() && index < visible.size(); ++index) {
    if (rate_of(ours[index]) != synced_rates_[index]) {
      visible[index].options().set_lr(rate_of(ours[index]));
    }
  }
  ours.erase(ours.begin() + std::min(std::ssize(ours), std::ssize(visible)), ours.end());
  synced_rates_.clear();
  for (std::size_t index = 0; index < visible.size(); ++index) {
    if (index == ours.size()) {
      ours.push_back(visible[index]);
    } else {
      ours[index].params() = visible[index].params();
      ours[index].set_options(visible[index].options().clone());
    }
    synced_rates_.push_back(rate_of(ours[index]));
  }
  return *optimizer_;
}

OptimizerAdapter::Kind LibTorchAdapter::kind() const {
  const optim::Optimizer& optimizer = *optimizer_;
  if (typeid(optimizer) == typeid(optim::SGD)) {
    return Kind::kSgd;
  }
  if (typeid(optimizer) == typeid(optim::Adam) || typeid(optimizer) == typeid(optim::AdamW)) {
    return Kind::kAdam;
  }
  return dynamic_cast<const optim::LBFGS*>(&optimizer) != nullptr ? Kind::kLbfgs : Kind::kOther;
}

bool LibTorchAdapter::is_elementwise() const {
  const optim::Optimizer& optimizer = *optimizer_;
  return kind() == Kind::kSgd || kind() == Kind::kAdam ||
         typeid(optimizer) == typeid(optim::RMSprop) || typeid(optimizer) == typeid(optim::Adagrad);
}

void LibTorchAdapter::require_fully_shardable(int /*degree*/, bool /*casts*/) const {
  throw std::invalid_argument(
      "sharding's stage 3 runs on FSDP2 (fully_shard), which only Python has; use stage 2");
}

std::string LibTorchAdapter::optimizer_name() const {
  const optim::Optimizer& optimizer = *optimizer_;
  return c10::demangle(typeid(optimizer).name());
}

std::vector<ParameterGroup> LibTorchAdapter::groups() {
  return c10::fmap(optimizer().param_groups(), [](const optim::OptimizerParamGroup& own) {
    ParameterGroup group{.parameters = own.params(), .lr = rate_of(own)};
    read_sgd(own.options(), group);
    read_adam<optim::AdamOptions>(own.options(), group);
    read_adam<optim::AdamWOptions>(own.options(), group);
    return group;
  });
}

void LibTorchAdapter::step(const Closure& closure) {
  // L-BFGS holds its options while the closure runs, so they must not be replaced meanwhile.
  optim::Optimizer& own = optimizer();
  const auto restore_wrapper = c10::make_scope_exit(
      [this, wrapper = std::exchange(wrapper_, nullptr)] { wrapper_ = wrapper; });
  own.step(closure);
}

std::vector<std::vector<at::Tensor>> LibTorchAdapter::state_of(
    const std::vector<at::Tensor>& parameters) const {
  return c10::fmap(parameters, [&](const at::Tensor& parameter) {
    const auto state = optimizer_->state().find(parameter.unsafeGetTensorImpl());
    std::vector<at::Tensor> tensors =
        state == optimizer_->state().end() ? std::vector<at::Tensor>() : tensors_in(*state->second);
    std::erase_if(tensors, [](const at::Tensor& tensor) { return !tensor.defined(); });
    return tensors;
  });
}

std::shared_ptr<OptimizerAdapter> LibTorchAdapter::copy_for(
    const std::vector<std::vector<at::Tensor>>& parameters) {
  const optim::Optimizer& own = optimizer();
  std::vector<optim::OptimizerParamGroup> groups;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    if (!parameters[index].empty()) {
      groups.emplace_back(parameters[index], own.param_groups()[index].options().clone());
    }
  }
  std::shared_ptr<optim::Optimizer> copy;
  copy_if_it_is<optim::SGD, optim::SGDOptions>(own, groups, copy);
  copy_if_it_is<optim::Adam, optim::AdamOptions>(own, groups, copy);
  copy_if_it_is<optim::AdamW, optim::AdamWOptions>(own, groups, copy);
  copy_if_it_is<optim::RMSprop, optim::RMSpropOptions>(own, groups, copy);
  copy_if_it_is<optim::Adagrad, optim::AdagradOptions>(own, groups, copy);
  copy_if_it_is<Lars, LarsOptions>(own, groups, copy);
  copy_if_it_is<Lamb, LambOptions>(own, groups, copy);
  if (!copy) {
    throw std::invalid_argument("it is none of LibTorch's or refleet's own classes");
  }
  return std::make_shared<LibTorchAdapter>(copy, no_models());
}

at::Tensor LibTorchAdapter::take_velocity(const at::Tensor& parameter) {
  auto& states = optimizer_->state();
  const auto state = states.find(parameter.unsafeGetTensorImpl());
  if (state == states.end()) {
    return {};
  }
  at::Tensor velocity = dynamic_cast<optim::SGDParamState&>(*state->second).momentum_buffer();
  states.erase(state);
  return velocity;
}

}  // namespace refleet::detail
