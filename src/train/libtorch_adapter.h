// A LibTorch optimizer and its modules, as the core wants them.
#pragma once

#include <refleet/detail/models.h>
#include <refleet/detail/optimizer_adapter.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <vector>

namespace refleet::detail {

/// The parameters, or the buffers, by their whole names.
std::vector<NamedTensor> tensors_of(const Models& models, bool buffers);

class LibTorchAdapter final : public OptimizerAdapter {
 public:
  LibTorchAdapter(std::unique_ptr<torch::optim::Optimizer> optimizer, Models models);

  /// The optimizer whose parameter groups the user sees and changes, or null once it is gone.
  /// LibTorch's accessors are not virtual, so its groups are copies that ours must follow.
  void follow(torch::optim::Optimizer* front) { front_ = front; }
  /// Brought up to date with the front.
  torch::optim::Optimizer& optimizer();

  [[nodiscard]] Kind kind() const override;
  [[nodiscard]] std::string optimizer_name() const override;
  [[nodiscard]] std::vector<ParameterGroup> groups() override;
  void step(const Closure& closure) override;
  at::Tensor take_velocity(const at::Tensor& parameter) override;
  [[nodiscard]] std::vector<NamedTensor> parameters() const override;
  [[nodiscard]] std::vector<NamedTensor> buffers() const override;
  [[nodiscard]] bool has_eager_checkpoints() const override { return false; }

 private:
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  Models models_;
  torch::optim::Optimizer* front_ = nullptr;
  /// By group: the rate that both had when they last agreed.
  std::vector<double> agreed_rates_;
};

}  // namespace refleet::detail
