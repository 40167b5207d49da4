// Deep Gradient Compression (Lin et al., 2018): each rank sends only its largest entries, and keeps
// the rest until they have grown.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

class Dgc {
 public:
  explicit Dgc(DgcConfigs configs) : configs_(std::move(configs)) {}

  /// `update` counts the updates taken so far.
  [[nodiscard]] bool compresses_at(std::int64_t update) const {
    return update >= configs_.rampup_begin_step;
  }

  /// `.grad` holds this rank's own finite gradients. Small weights get their mean over the ranks,
  /// and then SGD's own step.
  void update(std::int64_t update, const std::vector<ParameterGroup>& groups,
              const Weights& weights, OptimizerAdapter& adapter, Reducer& reducer);
  void list_state(StateFields& fields, const Weights& weights);

 private:
  /// Both flat, in the order of the weight's indices.
  struct State {
    at::Tensor velocity;
    at::Tensor residual;
  };

  struct Compressed {
    const ParameterGroup* group;
    at::Tensor parameter;
    at::Tensor gradient;
    std::int64_t count;
  };

  [[nodiscard]] float sparsity_at(std::int64_t update) const;
  static at::Tensor compress(const Compressed& weight, const State& state);
  static void apply(const std::vector<Compressed>& weights, const at::Tensor& messages);

  DgcConfigs configs_;
  /// By weight.
  std::vector<State> states_;
};

}  // namespace refleet::detail
