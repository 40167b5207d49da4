// LARS and LAMB as plain LibTorch optimizers.
#pragma once

#include <torch/optim/optimizer.h>

#include <tuple>
#include <vector>

namespace refleet {

/// Options of Lars.
struct LarsOptions : torch::optim::OptimizerCloneableOptions<LarsOptions> {
  // NOLINTNEXTLINE(google-explicit-constructor): a rate stands for options, as in LibTorch.
  LarsOptions(double lr) : lr_(lr) {}
  /// The learning rate.
  TORCH_ARG(double, lr);
  /// The momentum factor, as in SGD.
  TORCH_ARG(double, momentum) = 0.9;
  /// The trust coefficient, which multiplies each weight's layer-wise rate.
  TORCH_ARG(double, lars_coeff) = 0.001;
  /// The L2 penalty. With 0, the layer-wise rate is off too, and plain `lr` applies.
  TORCH_ARG(double, weight_decay) = 0.0005;
  /// Added to the denominator of the layer-wise rate.
  TORCH_ARG(double, eps) = 0;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

/// Options of Lamb.
struct LambOptions : torch::optim::OptimizerCloneableOptions<LambOptions> {
  using Betas = std::tuple<double, double>;

  // NOLINTNEXTLINE(google-explicit-constructor): a rate stands for options, as in LibTorch.
  LambOptions(double lr = 1e-3) : lr_(lr) {}
  /// The learning rate.
  TORCH_ARG(double, lr);
  /// The decay rates of Adam's two moving averages.
  TORCH_ARG(Betas, betas) = { 0.9, 0.999 };
  /// Added to the denominator of Adam's step.
  TORCH_ARG(double, eps) = 1e-6;
  /// Decoupled weight decay. Updates are scaled by the weight's norm even if this is 0.
  TORCH_ARG(double, weight_decay) = 0.01;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

namespace detail {

/// The base of Lars and Lamb. A call that throws std::invalid_argument has changed nothing.
template <typename Options>
class LayerwiseOptimizer : public torch::optim::Optimizer {
 public:
  LayerwiseOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     const Options& defaults);

  /// Adds a group, which inherits no option from the defaults. Call this on the Lars or Lamb
  /// itself, since the base class's version can lose options that are not LibTorch's.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's is not virtual
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Restores each group's options too. Weights are matched by position.
  void load(torch::serialize::InputArchive& archive) override;
};

extern template class LayerwiseOptimizer<LarsOptions>;
extern template class LayerwiseOptimizer<LambOptions>;

}  // namespace detail

/// LARS: SGD with momentum, where each weight's rate is scaled by its norm over its gradient's.
class Lars : public detail::LayerwiseOptimizer<LarsOptions> {
 public:
  Lars(const std::vector<torch::optim::OptimizerParamGroup>& groups, const LarsOptions& defaults)
      : LayerwiseOptimizer(groups, defaults) {}
  Lars(const std::vector<at::Tensor>& weights, const LarsOptions& defaults)
      : LayerwiseOptimizer({torch::optim::OptimizerParamGroup(weights)}, defaults) {}
};

/// LAMB: Adam with decoupled decay, where each weight's step has `lr` times that weight's norm.
class Lamb : public detail::LayerwiseOptimizer<LambOptions> {
 public:
  explicit Lamb(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const LambOptions& defaults = {})
      : LayerwiseOptimizer(groups, defaults) {}
  explicit Lamb(const std::vector<at::Tensor>& weights, const LambOptions& defaults = {})
      : LayerwiseOptimizer({torch::optim::OptimizerParamGroup(weights)}, defaults) {}
};

}  // namespace refleet
