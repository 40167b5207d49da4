// refleet::Lars and refleet::Lamb: layerwise_step behind LibTorch's optimizer interface.
#include <ATen/core/functional.h>
#include <c10/core/GradMode.h>
#include <refleet/optimizers.h>
#include <torch/serialize/input-archive.h>
#include <torch/serialize/output-archive.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>

#include "base/format.h"
#include "train/update/layerwise.h"

namespace refleet::detail {
namespace {

using torch::optim::OptimizerParamGroup;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

struct WeightState : torch::optim::OptimizerCloneableParamState<WeightState> {
  explicit WeightState(LayerwiseState state) : state(std::move(state)) {}

  LayerwiseState state;
};

template <typename Options>
constexpr const char* kClassName = std::is_same_v<Options, LarsOptions> ? "Lars" : "Lamb";

LayerwiseSettings to_settings(const LarsOptions& options) {
  return LarsSettings{.lr = options.lr(),
                      .momentum = options.momentum(),
                      .lars_coeff = options.lars_coeff(),
                      .weight_decay = options.weight_decay(),
                      .epsilon = options.eps()};
}

LayerwiseSettings to_settings(const LambOptions& options) {
  return LambSettings{.lr = options.lr(),
                      .beta1 = std::get<0>(options.betas()),
                      .beta2 = std::get<1>(options.betas()),
                      .eps = options.eps(),
                      .weight_decay = options.weight_decay()};
}

template <typename Options>
const Options& checked(const torch::optim::OptimizerOptions& any) {
  const auto* options = dynamic_cast<const Options*>(&any);
  if (options == nullptr) {
    throw std::invalid_argument(
        format("a parameter group of {0} needs {0}Options", kClassName<Options>));
  }
  require_valid(to_settings(*options));
  return *options;
}

LayerwiseState find_state(const torch::optim::Optimizer& optimizer, const at::Tensor& weight) {
  const auto found = optimizer.state().find(weight.unsafeGetTensorImpl());
  return found == optimizer.state().end() ? LayerwiseState()
                                          : dynamic_cast<const WeightState&>(*found->second).state;
}

c10::IValue read(InputArchive& archive, const std::string& key) {
  c10::IValue value;
  if (!archive.try_read(key, value)) {
    throw std::invalid_argument(
        format("the archive has no {}: it was not saved by refleet's Lars or Lamb", key));
  }
  return value;
}

std::vector<std::int64_t> group_sizes(const torch::optim::Optimizer& optimizer) {
  return c10::fmap(optimizer.param_groups(), [](const OptimizerParamGroup& group) -> std::int64_t {
    return std::ssize(group.params());
  });
}

std::string state_key(std::size_t weight, const std::string& part) {
  return format("weight_{}_{}", weight, part);
}

void write_group(OutputArchive& archive, const OptimizerParamGroup& group,
                 const torch::optim::Optimizer& optimizer) {
  group.options().serialize(archive);
  for (std::size_t i = 0; i < group.params().size(); ++i) {
    const auto [step, tensors, whole_norms] = find_state(optimizer, group.params()[i]);
    archive.write(state_key(i, "step"), c10::IValue(step));
    for (std::size_t part = 0; part < tensors.size(); ++part) {
      archive.write(state_key(i, std::to_string(part)), c10::IValue(tensors[part]));
    }
  }
}

LayerwiseState read_state(InputArchive& archive, std::size_t index, const at::Tensor& weight,
                          int tensor_count) {
  LayerwiseState state{.step = read(archive, state_key(index, "step")).toInt()};
  for (int part = 0; state.step > 0 && part < tensor_count; ++part) {
    const c10::IValue saved = read(archive, state_key(index, std::to_string(part)));
    state.tensors.push_back(restore_update_state(weight, saved.toTensor()));
  }
  return state;
}

}  // namespace

std::vector<at::Tensor> layerwise_tensors_in(const torch::optim::OptimizerParamState& state) {
  const auto* own = dynamic_cast<const WeightState*>(&state);
  return own != nullptr ? own->state.tensors : std::vector<at::Tensor>();
}

template <typename Options>
LayerwiseOptimizer<Options>::LayerwiseOptimizer(const std::vector<OptimizerParamGroup>& groups,
                                                const Options& defaults)
    : Optimizer(std::vector<OptimizerParamGroup>(),
                std::make_unique<Options>(checked<Options>(defaults))) {
  for (const OptimizerParamGroup& group : groups) {
    add_param_group(group);
  }
}

template <typename Options>
void LayerwiseOptimizer<Options>::add_param_group(const OptimizerParamGroup& group) {
  auto options = std::make_unique<Options>(
      checked<Options>(group.has_options() ? group.options() : defaults()));
  Optimizer::add_param_group(group);
  param_groups_.back().set_options(std::move(options));
}

template <typename Options>
at::Tensor LayerwiseOptimizer<Options>::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  std::vector<LayerwiseGroup> groups;
  groups.reserve(param_groups_.size());
  for (const OptimizerParamGroup& group : param_groups_) {
    groups.emplace_back(group.params(), to_settings(checked<Options>(group.options())));
  }
  layerwise_step(
      groups, [this](const at::Tensor& weight) { return find_state(*this, weight); },
      [this](const at::Tensor& weight, const LayerwiseState& state) {
        void* const key = weight.unsafeGetTensorImpl();
        auto& entry = state_[key];
        if (auto* known = dynamic_cast<WeightState*>(entry.get())) {
          *known = WeightState(state);
        } else {
          entry = std::make_unique<WeightState>(state);
        }
      });
  return loss;
}

template <typename Options>
void LayerwiseOptimizer<Options>::save(OutputArchive& archive) const {
  archive.write("optimizer", c10::IValue(kClassName<Options>));
  archive.write("group_sizes", c10::IValue(group_sizes(*this)));
  for (std::size_t i = 0; i < param_groups_.size(); ++i) {
    OutputArchive group(archive.compilation_unit());
    write_group(group, param_groups_[i], *this);
    archive.write(format("group_{}", i), group);
  }
}

template <typename Options>
void LayerwiseOptimizer<Options>::load(InputArchive& archive) {
  const std::string name = read(archive, "optimizer").toStringRef();
  const std::vector<std::int64_t> sizes = read(archive, "group_sizes").toIntVector();
  if (name != kClassName<Options> || sizes != group_sizes(*this)) {
    throw std::invalid_argument(c10::str(
        "the archive holds a ", name, " with groups of ", c10::IntArrayRef(sizes),
        " weights, but this is a ", kClassName<Options>, " with groups of ",
        c10::IntArrayRef(group_sizes(*this)), ": build the optimizer as it was when it was saved"));
  }
  std::vector<Options> options;
  decltype(state_) states;
  for (const OptimizerParamGroup& group : param_groups_) {
    InputArchive saved;
    archive.read(format("group_{}", options.size()), saved);
    options.emplace_back(0).serialize(saved);
    const int tensor_count = state_tensor_count(to_settings(checked<Options>(options.back())));
    for (std::size_t i = 0; i < group.params().size(); ++i) {
      const at::Tensor& weight = group.params()[i];
      if (const LayerwiseState state = read_state(saved, i, weight, tensor_count); state.step > 0) {
        states.emplace(weight.unsafeGetTensorImpl(), std::make_unique<WeightState>(state));
      }
    }
  }
  for (std::size_t i = 0; i < options.size(); ++i) {
    dynamic_cast<Options&>(param_groups_[i].options()) = options[i];
  }
  state_ = std::move(states);
}

template class LayerwiseOptimizer<LarsOptions>;
template class LayerwiseOptimizer<LambOptions>;

}  // namespace refleet::detail

namespace refleet {

void LarsOptions::serialize(torch::serialize::InputArchive& archive) {
  lr(detail::read(archive, "lr").toDouble());
  momentum(detail::read(archive, "momentum").toDouble());
  lars_coeff(detail::read(archive, "lars_coeff").toDouble());
  weight_decay(detail::read(archive, "weight_decay").toDouble());
  eps(detail::read(archive, "eps").toDouble());
}

void LarsOptions::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("lr", c10::IValue(lr()));
  archive.write("momentum", c10::IValue(momentum()));
  archive.write("lars_coeff", c10::IValue(lars_coeff()));
  archive.write("weight_decay", c10::IValue(weight_decay()));
  archive.write("eps", c10::IValue(eps()));
}

void LambOptions::serialize(torch::serialize::InputArchive& archive) {
  lr(detail::read(archive, "lr").toDouble());
  betas({detail::read(archive, "beta1").toDouble(), detail::read(archive, "beta2").toDouble()});
  eps(detail::read(archive, "eps").toDouble());
  weight_decay(detail::read(archive, "weight_decay").toDouble());
}

void LambOptions::serialize(torch::serialize::OutputArchive& archive) const {
  archive.write("lr", c10::IValue(lr()));
  archive.write("beta1", c10::IValue(std::get<0>(betas())));
  archive.write("beta2", c10::IValue(std::get<1>(betas())));
  archive.write("eps", c10::IValue(eps()));
  archive.write("weight_decay", c10::IValue(weight_decay()));
}

}  // namespace refleet
