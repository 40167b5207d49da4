// LARS and LAMB as plain LibTorch optimizers.
#pragma once

#include <torch/optim/optimizer.h>

#include <tuple>
#include <vector>

namespace refleet {

struct LarsOptions : torch::optim::OptimizerCloneableOptions<LarsOptions> {
  // NOLINTNEXTLINE(google-explicit-constructor): a rate stands for options, as in LibTorch.
  LarsOptions(double lr) : lr_(lr) {}
  TORCH_ARG(double, lr);
  TORCH_ARG(double, momentum) = 0.9;
  TORCH_ARG(double, lars_coeff) = 0.001;
  /// With 0, a weight also loses its own rate, and moves by `lr`.
  TORCH_ARG(double, weight_decay) = 0.0005;
  TORCH_ARG(double, eps) = 0;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

struct LambOptions : torch::optim::OptimizerCloneableOptions<LambOptions> {
  using Betas = std::tuple<double, double>;

  // NOLINTNEXTLINE(google-explicit-constructor): a rate stands for options, as in LibTorch.
  LambOptions(double lr = 1e-3) : lr_(lr) {}
  TORCH_ARG(double, lr);
  TORCH_ARG(Betas, betas) = { 0.9, 0.999 };
  TORCH_ARG(double, eps) = 1e-6;
  /// The trust ratio applies with 0 too.
  TORCH_ARG(double, weight_decay) = 0.01;

 public:
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;
  [[nodiscard]] double get_lr() const override { return lr(); }
  void set_lr(double rate) override { lr(rate); }
};

namespace detail {

/// What the two share. A call that throws std::invalid_argument has changed nothing.
template <typename Options>
class LayerwiseOptimizer : public torch::optim::Optimizer {
 public:
  LayerwiseOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     const Options& defaults);

  /// A group's options stand as they are: none is inherited from the defaults. Call this on the
  /// Lars or Lamb itself, since the base class's version can drop options that are not LibTorch's.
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

/// SGD with momentum, where each weight's rate follows the ratio of its norm to its gradient's.
class Lars : public detail::LayerwiseOptimizer<LarsOptions> {
 public:
  Lars(const std::vector<torch::optim::OptimizerParamGroup>& groups, const LarsOptions& defaults)
      : LayerwiseOptimizer(groups, defaults) {}
  Lars(const std::vector<at::Tensor>& weights, const LarsOptions& defaults)
      : LayerwiseOptimizer({torch::optim::OptimizerParamGroup(weights)}, defaults) {}
};

/// Adam with decoupled decay, where each weight moves by `lr` times its own norm.
class Lamb : public detail::LayerwiseOptimizer<LambOptions> {
 public:
  explicit Lamb(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                const LambOptions& defaults = {})
      : LayerwiseOptimizer(groups, defaults) {}
  explicit Lamb(const std::vector<at::Tensor>& weights, const LambOptions& defaults = {})
      : LayerwiseOptimizer({torch::optim::OptimizerParamGroup(weights)}, defaults) {}
};

}  // namespace refleet
