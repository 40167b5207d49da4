// Runs a compiled step beside plain LibTorch and compares all that a step changes.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <refleet/refleet.h>
#include <torch/torch.h>

#include <vector>

namespace refleet::tests {

inline torch::nn::Sequential make_mlp(int depth = 4) {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  nn::Sequential model;
  for (int layer = 0; layer < depth; ++layer) {
    model->push_back(nn::Linear(32, 32));
    model->push_back(nn::BatchNorm1d(32));
    model->push_back(nn::ReLU(nn::ReLUOptions().inplace(true)));
    model->push_back(nn::Dropout(0.2));
  }
  return model;
}

inline at::Tensor rows(std::int64_t count = 256) {
  return torch::randn({count, 32});
}

inline at::Tensor squared(torch::nn::Sequential& model, const at::Tensor& x) {
  return model->forward(x).square().mean();
}

/// A copy of the generator, weights, gradients and buffers.
inline std::vector<at::Tensor> state_of(const torch::nn::Module& model) {
  std::vector<at::Tensor> state{at::detail::getDefaultCPUGenerator().get_state()};
  for (const at::Tensor& parameter : model.parameters()) {
    state.push_back(parameter.detach().clone());
    state.push_back(parameter.grad().defined() ? parameter.grad().clone() : torch::empty({0}));
  }
  for (const at::Tensor& buffer : model.buffers()) {
    state.push_back(buffer.clone());
  }
  return state;
}

inline void expect_same(const std::vector<at::Tensor>& actual,
                        const std::vector<at::Tensor>& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t index = 0; index < actual.size(); ++index) {
    EXPECT_TRUE(actual[index].equal(expected[index])) << "tensor " << index;
  }
}

using Loss = std::function<at::Tensor(torch::nn::Sequential&, const at::Tensor&)>;

/// Two equal models: `model` runs through the compiled `step`, and `plain` directly.
struct Twins {
  explicit Twins(Loss loss_fn, const CompileOptions& options = {})
      : loss(std::move(loss_fn)),
        step([this](const at::Tensor& x) { return loss(model, x); }, model, options) {}

  void check_step(const at::Tensor& x) {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor start = generator.get_state();
    const at::Tensor expected = loss(plain, x);
    expected.backward();
    const std::vector<at::Tensor> expected_state = state_of(*plain);
    generator.set_state(start);
    EXPECT_TRUE(step(x).equal(expected));
    expect_same(state_of(*model), expected_state);
    EXPECT_LE(step.report().measured_peak_bytes, step.report().peak_bytes);
  }

  /// The third step is the first that runs with no capture.
  void train(int steps = 4) {
    for (int number = 0; number < steps; ++number) {
      check_step(rows());
      for (const torch::nn::Sequential& twin : {model, plain}) {
        torch::optim::SGD optimizer(twin->parameters(), 0.01);
        optimizer.step();
        optimizer.zero_grad();
      }
    }
  }

  torch::nn::Sequential model = make_mlp();
  torch::nn::Sequential plain = make_mlp();
  Loss loss;
  Step<std::function<at::Tensor(const at::Tensor&)>> step;
};

}  // namespace refleet::tests
