#include "support/counter.h"
#include "support/twins.h"

namespace refleet::tests {
namespace {

namespace nn = torch::nn;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// How many of the layers run depends on the input.
at::Tensor uneven(nn::Sequential& model, at::Tensor x) {
  const auto depth = static_cast<std::int64_t>(24 + (4 * x[0].argmax().item<std::int64_t>() % 20));
  for (auto layer = model->begin(); layer != model->begin() + depth; ++layer) {
    const NameScope name("layer" + std::to_string(layer - model->begin()));
    x = layer->forward(x);
  }
  return x.square().mean() * *x.data_ptr<float>();
}

TEST(MemoryBudget, KeepsHalfThePlainPeakWhereDepthDependsOnTheInput) {
  nn::Sequential model = make_mlp(10);
  nn::Sequential plain = make_mlp(10);
  const MemoryBudget budget = memory_budget("50%");
  for (int seed = 0; seed < 8; ++seed) {
    const at::Tensor x = rows(1024);
    at::Tensor expected;
    torch::manual_seed(seed);
    const std::int64_t plain_peak =
        Counter::peak_of([&] { (expected = uneven(plain, x)).backward(); });
    const std::vector<at::Tensor> expected_state = state_of(*plain);
    at::Tensor loss;
    torch::manual_seed(seed);
    const std::int64_t peak = Counter::peak_of([&] {
      const auto scope = budget.enter();
      (loss = uneven(model, x)).backward();
    });
    EXPECT_LE(peak, plain_peak / 2);
    EXPECT_TRUE(loss.equal(expected));
    expect_same(state_of(*model), expected_state);
  }
  EXPECT_THAT(budget.report().details, HasSubstr("(layer"));
}

TEST(MemoryBudget, ThrowsAsTheScopeEndsUnlessAnotherErrorIsOnItsWay) {
  nn::Sequential model = make_mlp();
  const auto step = [&](bool fails) {
    const auto scope = memory_budget(1000).enter();
    squared(model, rows()).backward();
    TORCH_CHECK(!fails, "the user's own error");
  };
  EXPECT_THAT([&] { step(false); }, ThrowsMessage<BudgetError>(HasSubstr("Live at the peak")));
  EXPECT_THAT([&] { step(true); }, ThrowsMessage<c10::Error>(HasSubstr("own error")));
}

TEST(MemoryBudget, ServesCompileAsItsFallback) {
  Twins twins([](nn::Sequential& model,
                 const at::Tensor& x) { return squared(model, x) * *x.data_ptr<float>(); },
              {.memory_budget = "60%"});
  twins.train();
  EXPECT_GT(twins.step.report().recomputed_ops, 0);
}

}  // namespace
}  // namespace refleet::tests
