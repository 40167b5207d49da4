#include <ATen/autocast_mode.h>

#include "support/twins.h"

namespace refleet::tests {
namespace {

namespace nn = torch::nn;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Calls a function directly, or as a region.
struct Way {
  template <typename Function, typename... Arguments>
  auto operator()(Function function, const Arguments&... arguments) const {
    return options ? recompute(*options, function, arguments...)
                   : detail::call(function, arguments...);
  }

  std::optional<RecomputeOptions> options;
};

using Scenario = std::function<void(nn::Sequential&, const Way&)>;

class InEachMode : public testing::TestWithParam<bool> {
 protected:
  static Way region(std::vector<int> offloaded = {}) {
    return {RecomputeOptions{.use_reentrant = GetParam(), .offload_indices = std::move(offloaded)}};
  }

  static void expect_plain(const Scenario& scenario, const Way& way = region()) {
    nn::Sequential plain = make_mlp();
    scenario(plain, Way());
    const std::vector<at::Tensor> expected = state_of(*plain);
    nn::Sequential model = make_mlp();
    scenario(model, way);
    expect_same(state_of(*model), expected);
  }
};
INSTANTIATE_TEST_SUITE_P(Recompute, InEachMode, testing::Bool());

void stacked(nn::Sequential& model, const Way& way) {
  const at::Tensor loss = way(model, way(model, rows())).square().mean();
  loss.backward({}, /*retain_graph=*/true);
  loss.backward();
}

TEST_P(InEachMode, DropoutBatchNormAndAnInputWithNoGradient) {
  expect_plain(stacked);
  expect_plain(stacked, region({0}));
}

TEST_P(InEachMode, TakesAndReturnsOrdinaryTypes) {
  expect_plain([](nn::Sequential& model, const Way& way) {
    const at::Tensor bias = model->ptr<nn::LinearImpl>(0)->forward(rows());
    const auto block = [&](const std::vector<at::Tensor>& pair,
                           const std::optional<at::Tensor>& mask, double scale) {
      const at::Tensor y = (model->forward(pair[0] * pair[1]) * scale) + bias;
      return std::tuple(y, y.argmax(1), mask, 7);
    };
    const auto [y, top, mask, seven] =
        way(block, std::vector{rows(), bias.sin()}, std::optional(rows()), 0.5);
    EXPECT_FALSE(top.requires_grad() || mask->requires_grad());
    EXPECT_EQ(seven, 7);
    y.square().sum().backward();
  });
}

TEST_P(InEachMode, NestsUnderAutocast) {
  expect_plain([](nn::Sequential& model, const Way& way) {
    const auto outer = [&](const at::Tensor& x) {
      return way(model, at::dropout(x, 0.5, true)).tanh();
    };
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor loss = way(outer, model->forward(rows())).sum();
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    loss.backward();
  });
}

TEST_P(InEachMode, FreesActivationsAndKnowsItsReplay) {
  std::vector<bool> seen;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  const auto block = [&](const at::Tensor& x) {
    seen.push_back(is_recomputing());
    const at::Tensor hidden = x.sin();
    activation = hidden.storage().getWeakStorageImpl();
    at::Tensor y = hidden.sin();
    seen.push_back(is_recomputing());
    return y;
  };
  const at::Tensor y = region()(block, rows().requires_grad_());
  EXPECT_TRUE(activation->expired());
  y.sum().backward();
  EXPECT_EQ(seen, GetParam() ? (std::vector{false, false, true, true})
                             : (std::vector{false, false, true}));
}

TEST_P(InEachMode, RefusesAChangedInputAndAReplayThatDiffers) {
  nn::Sequential model = make_mlp();
  const at::Tensor x = rows();
  const at::Tensor loss = region()(model, x).sum();
  x.add_(1);
  EXPECT_THAT([&] { loss.backward(); }, ThrowsMessage<std::exception>(HasSubstr("inplace")));
  const auto unsteady = [](const at::Tensor& y) {
    return y.slice(0, is_recomputing() ? 1 : 0).sin();
  };
  EXPECT_THAT([&] { region()(unsteady, rows().requires_grad_()).sum().backward(); },
              ThrowsMessage<std::exception>(HasSubstr("is now f32[255, 32]")));
  EXPECT_FALSE(is_recomputing());
}

TEST_P(InEachMode, SequentialAtEveryCut) {
  for (int segments = 1; segments <= 16; ++segments) {
    expect_plain([&](nn::Sequential& model, const Way& way) {
      const at::Tensor y =
          way.options ? recompute_sequential({.segments = segments, .use_reentrant = GetParam()},
                                             model, rows())
                      : model->forward(rows());
      y.square().sum().backward();
    });
  }
  EXPECT_THAT(detail::chunk_ends(10, 3), ElementsAre(3, 6));
}

TEST(Recompute, HooksAllowDoubleBackward) {
  const auto penalty = [](const Way& way) {
    nn::Sequential model = make_mlp();
    const at::Tensor x = rows().requires_grad_();
    const auto slopes = torch::autograd::grad({way(model, x).tanh().sum()}, {x}, {}, true, true);
    slopes[0].square().sum().backward();
    return state_of(*model);
  };
  expect_same(penalty({RecomputeOptions()}), penalty({}));
  EXPECT_THAT([&] { penalty({RecomputeOptions{.use_reentrant = true}}); },
              ThrowsMessage<std::exception>(HasSubstr("use_reentrant=False")));
}

at::Tensor named_passes(nn::Sequential& model, const at::Tensor& input) {
  const NameScope outer("net");
  at::Tensor x = input;
  for (const char* name : {"first", "second", "third"}) {
    const NameScope scope(name);
    x = model->forward(x);
  }
  return x.square().mean();
}

TEST(RecomputePass, NameScopesAreCheckpoints) {
  DistributedStrategy strategy;
  strategy.recompute = true;
  strategy.recompute_configs.checkpoints = {"net.first", "net.second"};
  Twins twins(named_passes, {.strategy = strategy});
  twins.train();
  EXPECT_THAT(twins.step.program(), HasSubstr("bwd_recompute_id=1"));
  EXPECT_THAT(twins.step.program(), testing::Not(HasSubstr("recompute_id=2")));
  EXPECT_LT(twins.step.report().peak_bytes, twins.step.report().plain_peak_bytes / 2);

  strategy.recompute_configs.checkpoints = {"net.secnd"};
  EXPECT_THAT([&] { Twins(named_passes, {.strategy = strategy}).step(rows()); },
              ThrowsMessage<std::invalid_argument>(HasSubstr("Did you mean \"net.second\"")));
}

}  // namespace
}  // namespace refleet::tests
