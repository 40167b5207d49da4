#include "train/update/layerwise_rule.h"

#include <algorithm>

#include "base/format.h"
#include "train/update/decay_exclusions.h"

namespace refleet::detail {

LayerwiseSettings LayerwiseRule::settings(const ParameterGroup& group, bool decays) const {
  if (is_lars_) {
    return LarsSettings{.lr = group.lr,
                        .momentum = group.momentum,
                        .lars_coeff = lars_.lars_coeff,
                        .weight_decay = decays ? lars_.lars_weight_decay : 0,
                        .epsilon = lars_.epsilon};
  }
  return LambSettings{.lr = group.lr,
                      .beta1 = group.beta1,
                      .beta2 = group.beta2,
                      .eps = group.eps,
                      .weight_decay = decays ? lamb_.lamb_weight_decay : 0};
}

void LayerwiseRule::require_usable(const std::vector<ParameterGroup>& groups) const {
  for (const ParameterGroup& group : groups) {
    require_valid(settings(group, /*decays=*/true));
  }
}

void LayerwiseRule::warn_of_unused_exclusions(const OptimizerAdapter& adapter) const {
  const std::vector<NamedTensor> parameters = adapter.parameters();
  for (const std::string& entry : exclusions()) {
    if (std::ranges::count(excluded_by(entry, parameters), true) == 0) {
      adapter.warn(format(
          "exclude_from_weight_decay has '{}', which is in no parameter's name, so it excludes "
          "nothing. Give a part of a name from named_parameters(), or of Paddle's name for the "
          "parameter, such as '.b' or 'layer_norm'",
          entry));
    }
  }
}

void LayerwiseRule::match_exclusions(const Weights& weights, const OptimizerAdapter& adapter) {
  const std::vector<NamedTensor> parameters = adapter.parameters();
  decays_.assign(weights.all().size(), true);
  for (const std::string& entry : exclusions()) {
    const std::vector<bool> excluded = excluded_by(entry, parameters);
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const int weight = weights.index_of(parameters[index].tensor);
      if (excluded[index] && weight != Weights::kAbsent) {
        decays_[weight] = false;
      }
    }
  }
}

void LayerwiseRule::update(const std::vector<ParameterGroup>& groups, const Weights& weights,
                           const std::function<Norms(const Norms&)>& whole_norms) {
  // One group for each weight, since the decay depends on the weight's name.
  std::vector<LayerwiseGroup> singles;
  for (const auto& [group, index] : weights.with_gradients(groups)) {
    singles.emplace_back(std::vector{weights.all()[index].parameter},
                         settings(*group, decays_[index]));
  }
  states_.resize(weights.all().size());
  const auto find = [&](const at::Tensor& weight) {
    const int index = weights.index_of(weight);
    LayerwiseState state = states_[index].step > 0 ? states_[index] : LayerwiseState();
    state.whole_norms = weights.owners().is_cut(index) ? whole_norms : nullptr;
    return state;
  };
  layerwise_step(singles, find, [&](const at::Tensor& weight, const LayerwiseState& state) {
    states_[weights.index_of(weight)] = state;
  });
}

void LayerwiseRule::list_state(StateFields& fields, const Weights& weights) {
  states_.resize(weights.all().size());
  const std::string prefix = is_lars_ ? "lars." : "lamb.";
  for (const int index : weights.indices()) {
    if (!weights.owners().has_part(index)) {
      fields.after_loading([this, index] { states_[index] = {}; });
      continue;
    }
    const Weight& weight = weights.all()[index];
    std::vector<at::Tensor>& tensors = states_[index].tensors;
    tensors.resize(is_lars_ ? 1 : 2);
    const auto make = [&weights, index] { return make_update_state(weights.own_values(index)); };
    const bool has_stepped = fields.count(prefix + "steps." + weight.name, states_[index].step) > 0;
    const bool has_mean = fields.tensor(prefix + "mean." + weight.name, tensors[0], make);
    const bool is_whole = is_lars_ || fields.tensor(prefix + "mean_square." + weight.name,
                                                    tensors[1], make) == has_mean;
    fields.require(is_whole && has_mean == has_stepped, "a weight's state is not whole");
  }
}

}  // namespace refleet::detail
