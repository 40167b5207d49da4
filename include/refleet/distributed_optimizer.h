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

struct OptimizerOptions {
  /// Clips the norm of all gradients together, once they are merged, reduced and unscaled.
  std::optional<double> max_grad_norm{};
  /// The ranks that train one model. By default those of init().
  std::optional<Group> group{};
};

/// An optimizer under a strategy, made by distributed_optimizer(). Its parameter groups stand for
/// the wrapped optimizer's: change their options, and add groups, here.
class DistributedOptimizer final : public torch::optim::Optimizer {
 public:
  DistributedOptimizer(std::unique_ptr<torch::optim::Optimizer> optimizer,
                       const DistributedStrategy& strategy, const detail::Models& model,
                       const OptimizerOptions& options);
  DistributedOptimizer(DistributedOptimizer&& other) noexcept;
  ~DistributedOptimizer() override;

  /// Run forward while the result lives: it applies `amp`, `memory_budget` and `enable_offload`.
  [[nodiscard]] std::shared_ptr<void> autocast() const;
  /// One micro-batch. An update averages over its micro-batches on all ranks by `weight`, such as
  /// the number of tokens that each mean loss is over. After the last, grad() is final.
  void backward(const at::Tensor& loss, double weight = 1);
  /// Updates the weights if the window of micro-batches is full.
  at::Tensor step(LossClosure closure = nullptr) override;
  /// backward(), step() and zero_grad(). Returns whether the weights were updated.
  bool minimize(const at::Tensor& loss, double weight = 1);
  /// Updates with the micro-batches so far, and returns whether there was an update. Every rank
  /// must call it.
  bool flush();
  /// Makes the ranks' weights and buffers equal. Every rank must call it.
  void synchronize();

  /// Its parameters get rank 0's values, so every rank must call it.
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): LibTorch's is not virtual
  void add_param_group(const torch::optim::OptimizerParamGroup& group);

  /// The switches in force, outermost first.
  [[nodiscard]] std::vector<std::string> applied() const;
  /// The switches that are on but have nothing to do, each with the reason.
  [[nodiscard]] std::map<std::string, std::string> inactive() const;
  [[nodiscard]] OptimizerStats stats() const;
  /// Of the latest eager step under the strategy's `memory_budget`.
  [[nodiscard]] Report report() const;

  /// The wrapped optimizer's state, and this rank's of the strategy.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend struct detail::OptimizerHandle;

  std::shared_ptr<detail::LibTorchAdapter> adapter_;
  std::shared_ptr<detail::OptimizerCore> core_;
};

/// Applies the strategy, which is read now, around any optimizer, and gives every rank the weights
/// and buffers of rank 0. Throws std::invalid_argument, on every rank, for what cannot work.
inline DistributedOptimizer distributed_optimizer(
    std::unique_ptr<torch::optim::Optimizer> optimizer, const DistributedStrategy& strategy,
    const detail::Models& model, const OptimizerOptions& options = {}) {
  return {std::move(optimizer), strategy, model, options};
}

}  // namespace refleet
