// LARS or LAMB in the place of the user's SGD or Adam, with that optimizer's settings.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <cstdint>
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
  /// The entries of `exclude_from_weight_decay` that are in no parameter's name.
  [[nodiscard]] std::vector<std::string> idle_exclusions(
      const std::vector<NamedTensor>& parameters) const;

  void update(const std::vector<ParameterGroup>& groups, const Weights& weights);
  void list_state(StateFields& fields, const Weights& weights);

 private:
  struct State {
    at::Tensor mean;
    at::Tensor mean_square;
    std::int64_t steps = 0;
  };

  [[nodiscard]] const std::vector<std::string>& exclusions() const {
    return is_lars_ ? lars_.exclude_from_weight_decay : lamb_.exclude_from_weight_decay;
  }
  [[nodiscard]] LarsSettings lars_settings(const ParameterGroup& group, bool decays) const;
  [[nodiscard]] LambSettings lamb_settings(const ParameterGroup& group, bool decays) const;
  void update_one(const ParameterGroup& group, const Weight& weight, State& state) const;

  bool is_lars_;
  LarsConfigs lars_;
  LambConfigs lamb_;
  /// By weight.
  std::vector<State> states_;
};

}  // namespace refleet::detail
