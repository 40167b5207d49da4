// The user's optimizer and model, as the C++ and Python front ends show them. Not a public
// interface.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/front_end.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace refleet::detail {

/// With those settings of SGD and Adam that a strategy takes over. The others' are left at zero.
struct ParameterGroup {
  std::vector<at::Tensor> parameters;
  double lr = 0;
  double weight_decay = 0;
  double momentum = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  /// A setting that is on, and that no strategy can take over, such as "amsgrad".
  std::string unusual_setting;
};

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
  /// It belongs to a normalisation layer.
  bool in_norm = false;
};

class OptimizerAdapter : public FrontEnd {
 public:
  enum class Kind : std::uint8_t { kSgd, kAdam, kLbfgs, kOther };
  /// Computes the loss and its gradients.
  using Closure = std::function<at::Tensor()>;

  [[nodiscard]] virtual Kind kind() const = 0;
  [[nodiscard]] virtual std::string optimizer_name() const = 0;
  [[nodiscard]] virtual std::vector<ParameterGroup> groups() = 0;
  /// Only L-BFGS is given a closure.
  virtual void step(const Closure& closure) = 0;
  /// Runs a strategy's update in the place of the optimizer's, between that one's hooks.
  virtual void step_by(const std::function<void()>& update) { update(); }
  /// Removes SGD's velocity for the parameter, and returns it if there was one.
  virtual at::Tensor take_velocity(const at::Tensor& parameter) = 0;

  /// The model's, in its own order. Empty without a model.
  [[nodiscard]] virtual std::vector<NamedTensor> parameters() const = 0;
  [[nodiscard]] virtual std::vector<NamedTensor> buffers() const = 0;

  /// Whether eager forwards recompute the strategy's `checkpoints`.
  [[nodiscard]] virtual bool has_eager_checkpoints() const = 0;
};

}  // namespace refleet::detail
