// The OptimizerAdapter for a LibTorch optimizer and its modules.
#pragma once

#include <refleet/detail/models.h>
#include <refleet/detail/optimizer_adapter.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace refleet::detail {

/// The models' parameters, or their buffers, with fully qualified names.
std::vector<NamedTensor> tensors_of(const Models& models, bool buffers);

inline Models no_models() {
  return std::vector<Models>();
}

class LibTorchAdapter final : public OptimizerAdapter {
 public:
  LibTorchAdapter(std::shared_ptr<torch::optim::Optimizer> optimizer, Models models)
      : optimizer_(std::move(optimizer)), models_(std::move(models)) {}

  /// Sets the optimizer that the user holds, or null once that is gone. LibTorch's param_groups()
  /// is not virtual, so the wrapper has its own copy of the groups, which the user may change.
  void set_wrapper(torch::optim::Optimizer* wrapper) { wrapper_ = wrapper; }
  /// The wrapped optimizer, after copying the wrapper's groups into it.
  torch::optim::Optimizer& optimizer();

  [[nodiscard]] Kind kind() const override;
  [[nodiscard]] std::string optimizer_name() const override;
  [[nodiscard]] std::vector<ParameterGroup> groups() override;
  void step(const Closure& closure) override;
  [[nodiscard]] std::vector<std::vector<at::Tensor>> state_of(
      const std::vector<at::Tensor>& parameters) const override;
  [[nodiscard]] std::shared_ptr<OptimizerAdapter> copy_for(
      const std::vector<std::vector<at::Tensor>>& parameters) override;
  [[nodiscard]] bool is_elementwise() const override;
  void drop_state(const at::Tensor& parameter) override {
    optimizer_->state().erase(parameter.unsafeGetTensorImpl());
  }
  void require_fully_shardable(int degree, bool casts) const override;
  at::Tensor take_velocity(const at::Tensor& parameter) override;
  [[nodiscard]] std::vector<NamedTensor> parameters() const override {
    return tensors_of(models_, /*buffers=*/false);
  }
  [[nodiscard]] std::vector<NamedTensor> buffers() const override {
    return tensors_of(models_, /*buffers=*/true);
  }
  [[nodiscard]] bool has_eager_checkpoints() const override { return false; }

 private:
  std::shared_ptr<torch::optim::Optimizer> optimizer_;
  Models models_;
  torch::optim::Optimizer* wrapper_ = nullptr;
  /// By group: the learning rate at the last synchronization with the wrapper.
  std::vector<double> synced_rates_;
};

}  // namespace refleet::detail
