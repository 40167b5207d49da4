// The parameters that an optimizer trains, and their master weights: the float32 copies that are
// updated in place of half-precision parameters.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "train/gradients/owners.h"

namespace refleet::detail {

struct Weight {
  [[nodiscard]] const at::Tensor& updated() const { return master.defined() ? master : parameter; }

  at::Tensor parameter;
  std::string name;
  /// Undefined if the optimizer updates the parameter itself. It covers only this rank's part.
  at::Tensor master;
  /// The parameter's metadata when it was registered.
  c10::ScalarType dtype = at::kFloat;
  c10::ScalarType grad_dtype = at::kFloat;
  c10::DimVector sizes;
  c10::DimVector strides;
  c10::Device device = c10::kCPU;
};

/// The registered parameters, in the model's order. A parameter is registered when it first
/// requires a gradient, and is never removed.
class Weights {
 public:
  static constexpr int kAbsent = -1;

  Weights() = default;
  explicit Weights(Owners owners) : owners_(std::move(owners)) {}

  [[nodiscard]] const std::vector<Weight>& all() const { return all_; }
  [[nodiscard]] const Owners& owners() const { return owners_; }
  /// What this rank updates of the weight: its master, or its own part of the parameter.
  [[nodiscard]] at::Tensor own_values(int index) const;
  [[nodiscard]] int index_of(const at::Tensor& parameter) const;
  [[nodiscard]] std::vector<int> indices() const;
  [[nodiscard]] bool has_masters() const;
  /// Every `.grad` that is defined.
  [[nodiscard]] std::vector<at::Tensor> gradients() const;
  /// The group and the index of each registered parameter that has a gradient, in group order.
  [[nodiscard]] std::vector<std::pair<const ParameterGroup*, int>> with_gradients(
      const std::vector<ParameterGroup>& groups) const;

  /// The groups' trainable parameters that are not registered yet. Throws std::invalid_argument if
  /// a registered one was moved, cast or resized.
  [[nodiscard]] std::vector<NamedTensor> new_parameters(const std::vector<ParameterGroup>& groups,
                                                        const OptimizerAdapter& adapter) const;
  /// Throws std::invalid_argument if a parameter's `grad_dtype` was set after its registration.
  void require_same_gradient_dtypes() const;
  /// Throws std::invalid_argument if any two overlap, of these and the weights so far.
  void require_separate_memory(std::vector<NamedTensor> parameters) const;
  /// With `half`, each float32 parameter outside a normalisation layer is cast to it, and each
  /// half-precision one gets a master.
  void add(const std::vector<NamedTensor>& new_parameters, std::optional<c10::ScalarType> half);
  /// Gives a weight another owner. Its master starts again from the parameter.
  void reassign(int index, int owner);

 private:
  [[nodiscard]] at::Tensor make_master(int index, const at::Tensor& values) const;

  Owners owners_;
  std::vector<Weight> all_;
  std::unordered_map<const c10::TensorImpl*, int> indices_;
};

/// Names such as "param_groups[0][2]", for parameters that no model names.
std::vector<NamedTensor> name_by_position(const std::vector<ParameterGroup>& groups);
/// The model's parameters, those that only the optimizer has, and the buffers, each once.
std::vector<NamedTensor> shared_tensors(const OptimizerAdapter& adapter,
                                        const std::vector<ParameterGroup>& groups);

/// The parameter's `grad_dtype`, or its own dtype if that allows any.
inline c10::ScalarType gradient_dtype(const at::Tensor& parameter) {
  const c10::ScalarType own = parameter.scalar_type();
  return parameter.is_leaf() ? parameter.grad_dtype().value_or(own) : own;
}

/// The dtype in which the weight's gradients are added up. `merges` is gradient_merge.
inline c10::ScalarType sum_dtype_of(const Weight& weight, bool merges) {
  const bool is_upcast =
      weight.master.defined() || (merges && c10::isReducedFloatingType(weight.grad_dtype));
  return is_upcast ? at::kFloat : weight.grad_dtype;
}

void cast_to_half(const NamedTensor& parameter, c10::ScalarType half);

}  // namespace refleet::detail
