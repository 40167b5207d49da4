// How the library reaches the user's optimizer and model, whether those are LibTorch's or Python's.
// Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/front_end.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace refleet::detail {

/// A parameter group, with the SGD and Adam settings that LARS, LAMB and DGC use in its place. They
/// stay zero for other optimizers.
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  /// The name of a setting that is on and that those three cannot follow, such as "amsgrad".
  std::string unusual_setting;
};

struct NamedTensor {
  /// Whether the tensor belongs to a normalisation layer.
  [[nodiscard]] bool in_norm() const { return module_class.find("Norm") != std::string::npos; }

  std::string name;
  at::Tensor tensor;
  /// The class of the module that holds the tensor, such as "LayerNorm". Empty if there is none.
  std::string module_class{};
};

class OptimizerAdapter : public FrontEnd {
 public:
  enum class Kind : std::uint8_t { kSgd, kAdam, kSparseAdam, kLbfgs, kOther };
  /// Computes the loss and its gradients.
  using Closure = std::function<at::Tensor()>;

  [[nodiscard]] virtual Kind kind() const = 0;
  [[nodiscard]] virtual std::string optimizer_name() const = 0;
  [[nodiscard]] virtual std::vector<ParameterGroup> groups() = 0;
  /// Only L-BFGS is given a closure.
  virtual void step(const Closure& closure) = 0;
  /// Runs `update` in place of the optimizer's own step, between that optimizer's step hooks.
  virtual void step_by(const std::function<void()>& update) { update(); }
  /// Removes SGD's velocity for the parameter, and returns it if there was one.
  virtual at::Tensor take_velocity(const at::Tensor& parameter) = 0;

  /// The model's tensors, in its own order. Empty if there is no model.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;

  /// Whether eager forwards recompute the strategy's `checkpoints`.
  [[nodiscard]] virtual bool has_eager_checkpoints() const = 0;
};

}  // namespace refleet::detail
