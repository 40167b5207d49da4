// Runs on two ranks under mpiexec.
#include "backend/memory_meter.h"
#include "support/twins.h"

namespace refleet::tests {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int kBlocks = 4;
constexpr std::int64_t kWidth = 33;
constexpr std::int64_t kRows = 1001;

at::Tensor summed(const at::Tensor& tensor) {
  at::Tensor sum = tensor.clone();
  init().all_reduce(sum);
  return sum;
}

/// Sums over the ranks, in forward or else in backward.
template <bool kInForward>
struct Reduce : torch::autograd::Function<Reduce<kInForward>> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& x) {
    return kInForward ? summed(x) : x.clone();
  }
  static variable_list backward(AutogradContext* /*context*/, const variable_list& gradients) {
    return {kInForward ? gradients[0] : summed(gradients[0])};
  }
};

struct Block : torch::nn::Module {
  [[nodiscard]] at::Tensor forward(const at::Tensor& x) const {
    at::Tensor hidden = at::gelu(Reduce<false>::apply(x).mm(columns));
    {
      const auto own_stream = get_rng_state_tracker().rng_state();
      hidden = at::dropout(hidden, 0.3, true);
    }
    return x + at::dropout(Reduce<true>::apply(hidden.mm(rows)), 0.3, true);
  }

  at::Tensor columns = register_parameter("columns", torch::randn({kWidth, 16}) / 6);
  at::Tensor rows = register_parameter("rows", torch::randn({16, kWidth}) / 6);
};

struct Outcome {
  std::vector<at::Tensor> state;
  std::int64_t kept_bytes = 0;
};

Outcome train(const std::optional<RecomputeHybridOptions>& options) {
  torch::manual_seed(1 + init().rank());
  Block block;
  torch::manual_seed(0);
  get_rng_state_tracker().reset();
  get_rng_state_tracker().add(RngStateTracker::kDefaultName, 100 + init().rank());
  const auto meter = detail::MemoryMeter::start(at::kCPU, detail::kUnlimitedBytes);
  at::Tensor x = torch::randn({kRows, kWidth});
  for (int count = 0; count < kBlocks; ++count) {
    x = options ? recompute_hybrid(*options, block, x) : block.forward(x);
  }
  Outcome outcome{.kept_bytes = meter->live() - static_cast<std::int64_t>(x.nbytes())};
  x.square().mean().backward();
  outcome.state = state_of(block);
  outcome.state.push_back(x);
  const auto own_stream = get_rng_state_tracker().rng_state();
  outcome.state.push_back(torch::rand({4}));
  return outcome;
}

TEST(TwoRanks, HybridEqualsPlainAndKeepsHalf) {
  const Group world = init();
  ASSERT_EQ(world.size(), 2);
  const Outcome plain = train(std::nullopt);
  const Outcome whole = train(RecomputeHybridOptions{.mp_group = world});
  const Outcome half = train(RecomputeHybridOptions{.mp_group = world.split(0), .partition = true});
  const Outcome none =
      train(RecomputeHybridOptions{.mp_group = world, .offload = true, .partition = true});
  for (const Outcome* outcome : {&whole, &half, &none}) {
    expect_same(outcome->state, plain.state);
  }
  EXPECT_EQ(whole.kept_bytes, kBlocks * kRows * kWidth * 4);
  EXPECT_EQ(half.kept_bytes, whole.kept_bytes / 2);
  EXPECT_EQ(none.kept_bytes, 0);
}

TEST(TwoRanks, PartitionRefusesInputsThatDiffer) {
  const Group world = init();
  EXPECT_EQ(world.split(world.rank()).size(), 1);
  const auto sine = [](const at::Tensor& x) { return x.sin(); };
  EXPECT_THAT(
      [&] {
        recompute_hybrid({.mp_group = world, .partition = true}, sine,
                         torch::full({5}, world.rank()));
      },
      testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr("rank 1 differ")));
}

}  // namespace
}  // namespace refleet::tests
