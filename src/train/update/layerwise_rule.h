// The `lars` and `lamb` switches: they replace the step of SGD or Adam, but use its settings.
#pragma once

#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <string>
#include <vector>

#include "train/gradients/weights.h"
#include "train/state/state_fields.h"
#include "train/update/layerwise.h"

namespace refleet::detail {

class LayerwiseRule {
 public:
  explicit LayerwiseRule(const DistributedStrategy& strategy)
      : is_lars_(strategy.lars), lars_(strategy.lars_configs), lamb_(strategy.lamb_configs) {}

  /// Throws std::invalid_argument for settings that are out of range.
  void require_usable(const std::vector<ParameterGroup>& groups) const;
  /// Warns of each entry of `exclude_from_weight_decay` that matches no parameter.
  void warn_of_unused_exclusions(const OptimizerAdapter& adapter) const;
  /// Call after registering weights.
  void match_exclusions(const Weights& weights, const OptimizerAdapter& adapter);

  /// `whole_norms` is for the weights that sharding has cut.
  void update(const std::vector<ParameterGroup>& groups, const Weights& weights,
              const std::function<Norms(const Norms&)>& whole_norms);
  [[nodiscard]] std::vector<at::Tensor> state_of(int weight) const {
    return weight < std::ssize(states_) ? states_[weight].tensors : std::vector<at::Tensor>();
  }
  void list_state(StateFields& fields, const Weights& weights);

 private:
  [[nodiscard]] const std::vector<std::string>& exclusions() const {
    return is_lars_ ? lars_.exclude_from_weight_decay : lamb_.exclude_from_weight_decay;
  }
  [[nodiscard]] LayerwiseSettings settings(const ParameterGroup& group, bool decays) const;

  bool is_lars_;
  LarsConfigs lars_;
  LambConfigs lamb_;
  /// By weight.
  std::vector<bool> decays_;
  std::vector<LayerwiseState> states_;
};

}  // namespace refleet::detail
