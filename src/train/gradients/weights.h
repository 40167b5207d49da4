// The parameters that an optimizer trains, and the float32 copies of half-precision ones.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace refleet::detail {

struct Weight {
  [[nodiscard]] const at::Tensor& updated() const { return master.defined() ? master : parameter; }

  at::Tensor parameter;
  std::string name;
  /// What the optimizer updates in the parameter's place, if defined.
  at::Tensor master;
  /// As it was when it joined.
  c10::ScalarType dtype = at::kFloat;
  c10::DimVector sizes;
  c10::Device device = c10::kCPU;
};

/// In the model's order. A parameter joins when it first needs a gradient, and never leaves.
class Weights {
 public:
  static constexpr int kAbsent = -1;

  [[nodiscard]] const std::vector<Weight>& all() const { return all_; }
  [[nodiscard]] int index_of(const at::Tensor& parameter) const;
  [[nodiscard]] bool has_masters() const;

  /// The groups' trainable parameters that have not joined. Throws std::invalid_argument if one
  /// that has was moved, cast or resized.
  [[nodiscard]] std::vector<NamedTensor> new_parameters(const std::vector<ParameterGroup>& groups,
                                                        const OptimizerAdapter& adapter) const;
  /// With `half`, each float32 parameter outside a normalisation layer is cast to it, and each
  /// half-precision one gets a master.
  void add(const std::vector<NamedTensor>& new_parameters, std::optional<c10::ScalarType> half);

 private:
  std::vector<Weight> all_;
  std::unordered_map<const c10::TensorImpl*, int> indices_;
};

/// For parameters that no model names.
std::vector<NamedTensor> name_by_place(const std::vector<ParameterGroup>& groups);

void cast_to_half(const NamedTensor& parameter, c10::ScalarType half);

/// While it lives, each parameter that has a master holds the master's data, so that any optimizer
/// updates that. Then the half-precision weights are rounded from the result.
class MastersInPlace {
 public:
  explicit MastersInPlace(const Weights& weights);
  MastersInPlace(const MastersInPlace&) = delete;
  MastersInPlace& operator=(const MastersInPlace&) = delete;
  ~MastersInPlace();

 private:
  struct Swapped {
    const Weight* weight;
    at::Tensor half;
  };

  std::vector<Swapped> swapped_;
};

}  // namespace refleet::detail
