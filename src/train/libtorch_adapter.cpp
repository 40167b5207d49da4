#include "train/libtorch_adapter.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include <stdexcept>
#include <tuple>
#include <typeinfo>
#include <utility>

namespace refleet::detail {
namespace {

namespace optim = torch::optim;

/// A user's own options need not have one.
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

/// Without template arguments, which may name other modules.
std::string own_name(const torch::nn::Module& module) {
  return module.name().substr(0, module.name().find('<'));
}

void collect(const torch::nn::Module& module, const std::string& prefix, bool buffers,
             std::vector<NamedTensor>& found) {
  const auto children = module.named_children();
  const bool in_norm = own_name(module).find("Norm") != std::string::npos;
  for (const auto& item :
       buffers ? module.named_buffers(/*recurse=*/false) : module.named_parameters(false)) {
    if (item.value().defined()) {
      found.push_back({.name = prefix + item.key(), .tensor = item.value(), .in_norm = in_norm});
    }
  }
  for (const auto& child : children) {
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

LibTorchAdapter::LibTorchAdapter(std::unique_ptr<optim::Optimizer> optimizer, Models models)
    : optimizer_(std::move(optimizer)), models_(std::move(models)) {}

optim::Optimizer& LibTorchAdapter::optimizer() {
  if (front_ == nullptr) {
    return *optimizer_;
  }
  std::vector<optim::OptimizerParamGroup>& ours = optimizer_->param_groups();
  std::vector<optim::OptimizerParamGroup>& shown = front_->param_groups();
  // A scheduler may have been given the wrapped optimizer before it was wrapped.
  for (std::size_t index = 0; index < agreed_rates_.size() && index < shown.size(); ++index) {
    if (rate_of(ours[index]) != agreed_rates_[index]) {
      shown[index].options().set_lr(rate_of(ours[index]));
    }
  }
  ours.erase(ours.begin() + std::min(std::ssize(ours), std::ssize(shown)), ours.end());
  agreed_rates_.clear();
  for (std::size_t index = 0; index < shown.size(); ++index) {
    if (index == ours.size()) {
      ours.push_back(shown[index]);
    } else {
      ours[index].params() = shown[index].params();
      ours[index].set_options(shown[index].options().clone());
    }
    agreed_rates_.push_back(rate_of(ours[index]));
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

std::string LibTorchAdapter::optimizer_name() const {
  const optim::Optimizer& optimizer = *optimizer_;
  return c10::demangle(typeid(optimizer).name());
}

std::vector<ParameterGroup> LibTorchAdapter::groups() {
  std::vector<ParameterGroup> groups;
  for (const optim::OptimizerParamGroup& own : optimizer().param_groups()) {
    ParameterGroup group{.parameters = own.params(), .lr = rate_of(own)};
    read_sgd(own.options(), group);
    read_adam<optim::AdamOptions>(own.options(), group);
    read_adam<optim::AdamWOptions>(own.options(), group);
    groups.push_back(std::move(group));
  }
  return groups;
}

void LibTorchAdapter::step(const Closure& closure) {
  // L-BFGS holds its options while the closure runs, so they must not be replaced meanwhile.
  optim::Optimizer& own = optimizer();
  const auto follow_again =
      c10::make_scope_exit([this, front = std::exchange(front_, nullptr)] { front_ = front; });
  own.step(closure);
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

std::vector<NamedTensor> LibTorchAdapter::parameters() const {
  return tensors_of(models_, /*buffers=*/false);
}

std::vector<NamedTensor> LibTorchAdapter::buffers() const {
  return tensors_of(models_, /*buffers=*/true);
}

}  // namespace refleet::detail
