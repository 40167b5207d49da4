#include <c10/util/ScopeExit.h>
#include <refleet/distributed_optimizer.h>
#include <torch/serialize/archive.h>

#include <stdexcept>
#include <typeinfo>
#include <utility>

#include "train/libtorch_adapter.h"
#include "train/optimizer_core.h"
#include "train/state/archive_tree.h"
#include "train/state/saved_optimizer.h"
#include "train/state/state_tree.h"

namespace refleet {
namespace {

using torch::optim::Optimizer;

const Optimizer& checked_wrappable(const std::unique_ptr<Optimizer>& optimizer) {
  if (!optimizer) {
    throw std::invalid_argument("the optimizer is a null pointer");
  }
  if (dynamic_cast<const DistributedOptimizer*>(optimizer.get()) != nullptr) {
    throw std::invalid_argument("the optimizer has a strategy already; put every switch in one");
  }
  return *optimizer;
}

}  // namespace

detail::OptimizerHandle::OptimizerHandle(DistributedOptimizer* optimizer)
    : core(optimizer != nullptr ? optimizer->core_ : nullptr) {}

detail::OptimizerHandle::OptimizerHandle(Optimizer& optimizer)
    : OptimizerHandle(dynamic_cast<DistributedOptimizer*>(&optimizer)) {
  plain = core ? nullptr : &optimizer;
}

detail::OptimizerCore& detail::OptimizerHandle::core_of(const DistributedOptimizer& optimizer) {
  return *optimizer.core_;
}

DistributedOptimizer::DistributedOptimizer(std::unique_ptr<Optimizer> optimizer,
                                           const DistributedStrategy& strategy,
                                           const detail::Models& model,
                                           const OptimizerOptions& options)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                checked_wrappable(optimizer).defaults().clone()) {
  // Not through add_param_group(), which treats options with default values as unset.
  param_groups_ = std::vector(optimizer->param_groups());
  adapter_ = std::make_shared<detail::LibTorchAdapter>(std::move(optimizer), model);
  adapter_->set_wrapper(this);
  core_ = std::make_shared<detail::OptimizerCore>(
      adapter_, strategy, options.group ? *options.group : init(), options.max_grad_norm);
}

DistributedOptimizer::DistributedOptimizer(DistributedOptimizer&& other) noexcept
    : Optimizer(std::move(static_cast<Optimizer&>(other))),
      adapter_(std::move(other.adapter_)),
      core_(std::move(other.core_)) {
  if (adapter_) {
    adapter_->set_wrapper(this);
  }
}

DistributedOptimizer::~DistributedOptimizer() {
  if (adapter_) {
    adapter_->set_wrapper(nullptr);
  }
}

std::shared_ptr<void> DistributedOptimizer::autocast() const {
  return core_->enter_forward();
}

void DistributedOptimizer::backward(const at::Tensor& loss, double weight) {
  core_->backward(loss, weight, [](const at::Tensor& scaled) { scaled.backward(); });
}

at::Tensor DistributedOptimizer::step(LossClosure closure) {
  return core_->step(closure);
}

bool DistributedOptimizer::minimize(const at::Tensor& loss, double weight) {
  backward(loss, weight);
  const auto clear = c10::make_scope_exit([this] { zero_grad(); });
  step();
  return core_->updater().has_updated();
}

bool DistributedOptimizer::flush() {
  core_->flush();
  return core_->updater().has_updated();
}

void DistributedOptimizer::synchronize() {
  core_->synchronize();
}

void DistributedOptimizer::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  Optimizer::add_param_group(group);
  // LibTorch replaces options with the defaults unless they are of one of its own types.
  if (group.has_options()) {
    const torch::optim::OptimizerOptions& options = group.options();
    if (!c10::demangle(typeid(options).name()).starts_with("torch::optim::")) {
      param_groups_.back().set_options(options.clone());
    }
  }
  try {
    core_->note_new_group();
  } catch (...) {
    param_groups_.pop_back();
    throw;
  }
}

std::vector<std::string> DistributedOptimizer::applied() const {
  return core_->composition().applied;
}

std::map<std::string, std::string> DistributedOptimizer::inactive() const {
  return core_->composition().inactive;
}

OptimizerStats DistributedOptimizer::stats() const {
  return core_->updater().stats();
}

Report DistributedOptimizer::report() const {
  return core_->report();
}

void DistributedOptimizer::save(torch::serialize::OutputArchive& archive) const {
  std::vector<at::Tensor> tensors;
  const std::string tree = detail::encode_tree(core_->state(), tensors);
  const Optimizer& wrapped = adapter_->optimizer();
  detail::require_own_save(wrapped);
  wrapped.save(archive);
  archive.write(detail::kFieldsTreeKey, c10::IValue(detail::copy_bytes(tree)));
  archive.write(detail::kFieldsTensorsKey, c10::IValue(tensors));
}

void DistributedOptimizer::load(torch::serialize::InputArchive& archive) {
  std::optional<detail::StateDict> saved;
  if (c10::IValue tree, tensors; archive.try_read(detail::kFieldsTreeKey, tree)) {
    archive.read(detail::kFieldsTensorsKey, tensors);
    saved = detail::decode_tree(detail::bytes_of(tree.toTensor().cpu()), tensors.toTensorVector())
                .toGenericDict();
  }
  Optimizer& wrapped = adapter_->optimizer();
  core_->load_state(saved, [&] { detail::load_replacing_state(wrapped, archive); });
  for (std::size_t index = 0; index < param_groups_.size(); ++index) {
    param_groups_[index].set_options(wrapped.param_groups()[index].options().clone());
  }
  // Synchronize now. Later the loaded rates would look like a scheduler's change, and would
  // override a rate that the user sets after loading.
  adapter_->optimizer();
}

}  // namespace refleet
