// What the C++ classes add. tests/python/train/test_layerwise.py checks the arithmetic.
#include <gmock/gmock.h>
#include <refleet/optimizers.h>
#include <torch/torch.h>

#include <sstream>

namespace refleet {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using torch::optim::OptimizerParamGroup;

at::Tensor weight_with_gradient() {
  at::Tensor weight = torch::tensor({3.0, 4.0}, torch::requires_grad());
  weight.mutable_grad() = torch::tensor({0.6, -0.8});
  return weight;
}

void expect_at(const at::Tensor& weight, double first, double second) {
  EXPECT_NEAR(weight[0].item<double>(), first, 1e-6);
  EXPECT_NEAR(weight[1].item<double>(), second, 1e-6);
}

TEST(Lars, FollowsGroupsAndSchedulers) {
  const at::Tensor decayed = weight_with_gradient();
  const at::Tensor excluded = weight_with_gradient();
  const OptimizerParamGroup plain(
      {excluded}, std::make_unique<LarsOptions>(LarsOptions(1).momentum(0).weight_decay(0)));
  Lars optimizer({OptimizerParamGroup({decayed}), plain}, 0.1);
  optimizer.step();
  optimizer.step();
  expect_at(decayed, 2.99913, 4.0011542);
  expect_at(excluded, 1.8, 5.6);
  torch::optim::StepLR scheduler(optimizer, 1, 0.5);
  scheduler.step();
  scheduler.step();
  optimizer.step();
  const double rate = optimizer.param_groups()[1].options().get_lr();
  EXPECT_LT(rate, 1);
  expect_at(excluded, 1.8 - (0.6 * rate), 5.6 + (0.8 * rate));
}

TEST(Lamb, RunsAClosureWithGradients) {
  const at::Tensor weight = weight_with_gradient();
  Lamb optimizer({weight}, 0.1);
  optimizer.step();
  expect_at(weight, 2.6342363, 4.3409061);
  const torch::NoGradGuard no_grad;
  const at::Tensor loss = optimizer.step([&] {
    optimizer.zero_grad();
    at::Tensor product = weight.dot(torch::tensor({0.2, 0.4}));
    product.backward();
    return product;
  });
  EXPECT_NEAR(loss.item<double>(), 2.2632097, 1e-6);
  expect_at(weight, 2.1414472, 4.4633216);
}

template <typename Optimizer, typename Options>
void expect_to_resume(const Options& options) {
  const at::Tensor weight = weight_with_gradient();
  const at::Tensor unused = torch::ones({3}, torch::requires_grad());
  Optimizer unbroken({unused, weight}, options);
  unbroken.step();
  std::stringstream file;
  torch::save(unbroken, file);
  const at::Tensor twin = weight.detach().clone();
  Optimizer resumed({unused, twin}, 7.0);
  torch::load(resumed, file);
  weight.mutable_grad() = twin.mutable_grad() = torch::tensor({0.2, 0.4});
  unbroken.step();
  resumed.step();
  EXPECT_TRUE(twin.equal(weight));
}

TEST(Layerwise, ResumesBitForBit) {
  expect_to_resume<Lars>(LarsOptions(0.1).momentum(0.5).lars_coeff(1).weight_decay(0.2).eps(0.3));
  expect_to_resume<Lamb>(LambOptions(0.1).betas({0.5, 0.6}).weight_decay(0.2).eps(0.3));
}

TEST(Layerwise, LoadsNothingFromAnotherOptimizer) {
  Lamb saved({weight_with_gradient(), weight_with_gradient()}, 0.1);
  saved.step();
  const auto expect_refusal = [&](torch::optim::Optimizer&& optimizer, const char* reason) {
    std::stringstream file;
    torch::save(saved, file);
    EXPECT_THAT([&] { torch::load(optimizer, file); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(reason)));
    EXPECT_TRUE(optimizer.state().empty());
    EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 7);
  };
  expect_refusal(Lars({torch::ones({2}), torch::ones({2})}, 7), "holds a Lamb");
  expect_refusal(Lamb({torch::ones({2})}, 7), "groups of [1]");
  expect_refusal(Lamb({torch::ones({2}), torch::ones({3})}, 7), "Float[3]");
}

TEST(Layerwise, AppliesNothingOnBadInput) {
  const at::Tensor first = weight_with_gradient();
  const at::Tensor second = weight_with_gradient();
  EXPECT_THAT([&] { Lamb({first}, LambOptions().betas({0.9, 1})); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("beta2")));
  Lamb optimizer({first, second});
  const OptimizerParamGroup of_lars({torch::ones({1})}, std::make_unique<LarsOptions>(1));
  EXPECT_THAT([&] { optimizer.add_param_group(of_lars); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("LambOptions")));
  second.mutable_grad() = second.grad().to_sparse();
  EXPECT_THAT([&] { optimizer.step(); }, ThrowsMessage<std::invalid_argument>(HasSubstr("sparse")));
  expect_at(first, 3, 4);
  EXPECT_TRUE(optimizer.state().empty());
}

}  // namespace
}  // namespace refleet
