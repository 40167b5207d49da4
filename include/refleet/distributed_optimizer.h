// distributed_optimizer(): applies a DistributedStrategy around a LibTorch optimizer.
#pragma once

#include <refleet/detail/models.h>
#include <refleet/group.h>
#include <refleet/options.h>
#include <refleet/report.h>
#include <refleet/stats.h>
#include <refleet/strategy.h>
#include <torch/optim/optimizer.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace refleet {
namespace detail {
class LibTorchAdapter;
}

/// Options of distributed_optimizer().
struct OptimizerOptions {
  /// Clips the norm of all gradients together, after accumulation, all-reduce and unscaling.
  std::optional<double> max_grad_norm{};
  /// The ranks that train one model. The default is the group from init().
  std::optional<Group> group{};
};

/// An optimizer that applies a strategy, made by distributed_optimizer(). Change options and add
/// parameter groups here, and not on the wrapped optimizer.
class DistributedOptimizer final : public torch::optim::Optimizer {
 public:
  /// The same as distributed_optimizer().
  DistributedOptimizer(std::unique_ptr<torch::optim::Optimizer> optimizer,
                       const DistributedStrategy& strategy, const detail::Models& model,
                       const OptimizerOptions& options);
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer() override;

  /// Hold the result during forward. It applies `amp`, `memory_budget` and `enable_offload`.
  [[nodiscard]] std::shared_ptr<void> autocast() const;
  /// Runs backward for one micro-batch. An update averages its micro-batches on all ranks by
  /// `weight`, such as the number of tokens behind each mean loss. After the last, grad() is final.
  void backward(const at::Tensor& loss, double weight = 1);
  /// Updates the weights, if all the micro-batches of this update have run.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// Calls backward(), step() and zero_grad(). Returns whether the weights were updated.
  bool minimize(const at::Tensor& loss, double weight = 1);
  /// Updates with the micro-batches so far, and returns whether there was an update. Every rank
  /// must call it.
  bool flush();
  /// Makes the ranks' weights and buffers equal. Every rank must call it.
  void synchronize();

  /// Adds parameters and gives them rank 0's values, so every rank must call it.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's is not virtual
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  /// The names of the strategy's switches that are in effect, in a fixed order.
  [[nodiscard]] std::vector<std::string> applied() const;
  /// The switches that are on but have nothing to do, each with the reason.
  [[nodiscard]] std::map<std::string, std::string> inactive() const;
  /// Counters of updates, skipped updates and bytes sent.
  [[nodiscard]] OptimizerStats stats() const;
  /// Describes the latest eager step under the strategy's `memory_budget`.
  [[nodiscard]] Report report() const;

  /// Writes the wrapped optimizer's state and this rank's strategy state, for torch::save.
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Restores what save() wrote, for torch::load.
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::OptimizerHandle;

  std::shared_ptr<detail::LibTorchAdapter> adapter_;
  std::shared_ptr<detail::OptimizerCore> core_;
};

/// Wraps any optimizer in a strategy, which is read only now, and gives every rank the weights and
/// buffers of rank 0. An invalid setup throws std::invalid_argument on every rank.
inline DistributedOptimizer distributed_optimizer(
    std::unique_ptr<torch::optim::Optimizer> optimizer, const DistributedStrategy& strategy,
    const detail::Models& model, const OptimizerOptions& options = {}) {
  return {std::move(optimizer), strategy, model, options};
}

}  // namespace refleet
