#include "train/update/layerwise_rule.h"

#include <algorithm>

namespace refleet::detail {
namespace {

bool contains(const std::string& name, const std::string& part) {
  return name.find(part) != std::string::npos;
}

}  // namespace

LarsSettings LayerwiseRule::lars_settings(const ParameterGroup& group, bool decays) const {
  return {.lr = group.lr,
          .momentum = group.momentum,
          .lars_coeff = lars_.lars_coeff,
          .weight_decay = decays ? lars_.lars_weight_decay : 0,
          .epsilon = lars_.epsilon};
}

LambSettings LayerwiseRule::lamb_settings(const ParameterGroup& group, bool decays) const {
  return {.lr = group.lr,
          .beta1 = group.beta1,
          .beta2 = group.beta2,
          .eps = group.eps,
          .weight_decay = decays ? lamb_.lamb_weight_decay : 0};
}

void LayerwiseRule::require_usable(const std::vector<ParameterGroup>& groups) const {
  for (const ParameterGroup& group : groups) {
    if (is_lars_) {
      require_valid(lars_settings(group, /*decays=*/true));
    } else {
      require_valid(lamb_settings(group, /*decays=*/true));
    }
  }
}

std::vector<std::string> LayerwiseRule::idle_exclusions(
    const std::vector<NamedTensor>& parameters) const {
  std::vector<std::string> idle = exclusions();
  std::erase_if(idle, [&](const std::string& part) {
    return std::ranges::any_of(
        parameters, [&](const NamedTensor& parameter) { return contains(parameter.name, part); });
  });
  return idle;
}

void LayerwiseRule::update(const std::vector<ParameterGroup>& groups, const Weights& weights) {
  for (const Weight& weight : weights.all()) {
    if (weight.parameter.grad().defined()) {
      require_updatable(weight.parameter, weight.parameter.grad());
    }
  }
  states_.resize(weights.all().size());
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      const int index = weights.index_of(parameter);
      if (index != Weights::kAbsent && parameter.grad().defined()) {
        update_one(group, weights.all()[index], states_[index]);
      }
    }
  }
}

void LayerwiseRule::update_one(const ParameterGroup& group, const Weight& weight,
                               State& state) const {
  const at::Tensor& parameter = weight.parameter;
  const bool decays = std::ranges::none_of(
      exclusions(), [&](const std::string& part) { return contains(weight.name, part); });
  if (state.steps == 0) {
    state.mean = make_update_state(parameter);
    state.mean_square = is_lars_ ? at::Tensor() : make_update_state(parameter);
  }
  ++state.steps;
  if (is_lars_) {
    lars_update(parameter, parameter.grad(), state.mean, lars_settings(group, decays));
  } else {
    lamb_update(parameter, parameter.grad(), state.mean, state.mean_square, state.steps,
                lamb_settings(group, decays));
  }
}

void LayerwiseRule::list_state(StateFields& fields, const Weights& weights) {
  states_.resize(weights.all().size());
  for (std::size_t index = 0; const Weight& weight : weights.all()) {
    State& state = states_[index++];
    const std::string prefix = is_lars_ ? "lars." : "lamb.";
    const auto make = [&weight] { return make_update_state(weight.updated()); };
    const bool has_stepped = fields.count(prefix + "steps." + weight.name, state.steps) > 0;
    const bool has_mean = fields.tensor(prefix + "mean." + weight.name, state.mean, make);
    const bool is_whole = is_lars_ || fields.tensor(prefix + "mean_square." + weight.name,
                                                    state.mean_square, make) == has_mean;
    fields.require(is_whole && has_mean == has_stepped, "a weight's state is not whole");
  }
}

}  // namespace refleet::detail
