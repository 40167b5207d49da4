// The LARS and LAMB updates, which scale each weight's step by that weight's norm. The C++ classes,
// the Python classes and the strategy's switches all run layerwise_step().
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <variant>
#include <vector>

#include "backend/cpu/layerwise_kernels.h"

namespace torch::optim {
class OptimizerParamState;
}

namespace refleet::detail {

struct LarsSettings {
  double lr = 0;
  double momentum = 0;
  double lars_coeff = 0;
  double weight_decay = 0;
  double epsilon = 0;
};

struct LambSettings {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
};

using LayerwiseSettings = std::variant<LarsSettings, LambSettings>;
using LayerwiseGroup = std::pair<std::vector<at::Tensor>, LayerwiseSettings>;

/// One weight's state. Before its first update there are no tensors.
struct LayerwiseState {
  std::int64_t step = 0;
  /// LARS's velocity, or LAMB's two moments, in the weight's layout and in at least float32.
  std::vector<at::Tensor> tensors;
  /// Set if the weight is some rows of a larger one. It turns their norms into those of the whole.
  std::function<Norms(const Norms&)> whole_norms{};
};

inline int state_tensor_count(const LayerwiseSettings& settings) {
  return std::holds_alternative<LarsSettings>(settings) ? 1 : 2;
}

/// Nothing unless the state is that of a C++ Lars or Lamb.
std::vector<at::Tensor> layerwise_tensors_in(const torch::optim::OptimizerParamState& state);

/// Throws std::invalid_argument, naming the setting that is out of range.
void require_valid(const LayerwiseSettings& settings);

/// A state tensor of zeros for the weight.
at::Tensor make_update_state(const at::Tensor& weight);
/// A state tensor with the values of `saved`. Throws std::invalid_argument for another shape.
at::Tensor restore_update_state(const at::Tensor& weight, const at::Tensor& saved);

/// Updates each weight that has a gradient, in place and outside autograd. The caller keeps the
/// states, and gives access through `find` and `store`. All settings, weights and states are
/// checked first, so nothing has changed if this throws std::invalid_argument.
void layerwise_step(
    const std::vector<LayerwiseGroup>& groups,
    const std::function<LayerwiseState(const at::Tensor& weight)>& find,
    const std::function<void(const at::Tensor& weight, const LayerwiseState&)>& store);

}  // namespace refleet::detail
