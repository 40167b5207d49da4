// Runs under mpiexec, on two ranks and on three.
#include "comm/collectives.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <torch/torch.h>

#include <thread>

namespace refleet::tests {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

/// Enough items for several pieces, and a last one that does not divide evenly.
constexpr std::int64_t kLong = 3'300'007;

/// What `rank` contributes, which any rank can work out.
at::Tensor share(int rank, std::int64_t count, at::ScalarType dtype = at::kFloat) {
  const at::Tensor values = at::rand({count}, at::detail::createCPUGenerator(rank + 1));
  return dtype == at::kBool ? values > 0.5 : (values * 100).to(dtype);
}

at::Tensor total(std::int64_t count, at::ScalarType dtype = at::kFloat) {
  const at::ScalarType wide = c10::isReducedFloatingType(dtype) ? at::kFloat : dtype;
  at::Tensor sum = at::zeros({count}, wide);
  for (int rank = 0; rank < init().size(); ++rank) {
    sum += share(rank, count, dtype).to(wide);
  }
  return sum.to(dtype);
}

TEST(Collectives, SumIsInTheOrderOfRankWhateverTheSize) {
  const Group world = init();
  const auto check = [&](std::int64_t count, at::ScalarType dtype) {
    const at::Tensor mine = share(world.rank(), count, dtype);
    world.all_reduce(mine);
    EXPECT_TRUE(mine.equal(total(count, dtype))) << count << " of " << dtype;
  };
  for (const auto dtype : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble, at::kChar, at::kByte,
                           at::kInt, at::kLong, at::kComplexFloat}) {
    for (const std::int64_t count : {0, 1, 1001, 40'001}) {
      check(count, dtype);
    }
  }
  check(kLong, at::kFloat);
  check(kLong, at::kBFloat16);
}

TEST(Collectives, GatherAndBroadcastMoveAnyType) {
  const Group world = init();
  const int last = world.size() - 1;
  const auto check = [&](std::int64_t count, at::ScalarType dtype) {
    const at::Tensor mine = share(world.rank(), count, dtype);
    const at::Tensor gathered = world.all_gather(mine);
    for (int rank = 0; rank <= last; ++rank) {
      EXPECT_TRUE(gathered[rank].equal(share(rank, count, dtype))) << count << " of " << dtype;
    }
    world.broadcast(mine, last);
    EXPECT_TRUE(mine.equal(share(last, count, dtype))) << count << " of " << dtype;
  };
  for (const auto dtype : {at::kBool, at::kHalf, at::kShort, at::kComplexDouble}) {
    for (const std::int64_t count : {0, 1, 40'001}) {
      check(count, dtype);
    }
  }
  check(kLong, at::kFloat);
}

TEST(Collectives, BroadcastWritesThroughViewsAndOutsideAutograd) {
  const Group world = init();
  const at::Tensor weight = share(world.rank(), 12).view({3, 4}).detach().requires_grad_();
  world.broadcast(weight.select(1, 2));
  const at::Tensor expected = share(world.rank(), 12).view({3, 4});
  expected.select(1, 2).copy_(share(0, 12).view({3, 4}).select(1, 2));
  EXPECT_TRUE(weight.equal(expected));
  EXPECT_TRUE(weight.is_leaf());

  const at::Tensor expanded = share(world.rank(), 4).expand({3, 4});
  world.broadcast(expanded);
  EXPECT_TRUE(expanded.equal(share(0, 4).expand({3, 4})));
  if (world.rank() == 0) {
    world.broadcast(share(0, 12).view({3, 4}));
  } else {
    EXPECT_THAT([&] { world.broadcast(expanded); },
                ThrowsMessage<std::invalid_argument>(HasSubstr("clone it first")));
  }
}

TEST(Collectives, ManyRunAtOnceFromAnyThreadAndAWaitMayBeDropped) {
  const Group world = init();
  std::vector<at::Tensor> tensors;
  std::vector<detail::Wait> waits;
  for (std::int64_t count = 1; count < 1'000'000; count *= 7) {
    tensors.push_back(share(world.rank(), count));
    std::thread([&] { waits.push_back(detail::start_all_reduce(world, tensors.back())); }).join();
    std::ignore = detail::start_all_reduce(world, at::ones({count}));
  }
  for (std::size_t index = waits.size(); index-- > 0;) {
    waits[index]();
    EXPECT_TRUE(tensors[index].equal(total(tensors[index].numel())));
  }
}

TEST(Collectives, BadArgumentsAreRefusedAndTheGroupGoesOn) {
  const Group world = init();
  const auto refusal = [](const char* text) {
    return ThrowsMessage<std::invalid_argument>(HasSubstr(text));
  };
  EXPECT_THAT([&] { world.all_reduce(at::ones({2}, at::kBool)); }, refusal("cast them"));
  EXPECT_THAT([&] { world.all_reduce(at::ones({2}).to_sparse()); }, refusal("dense"));
  EXPECT_THAT([&] { world.broadcast(at::ones({2}), world.size()); }, refusal("root"));
  EXPECT_THAT([] { init({.timeout = 12.5}); }, refusal("first call"));
  EXPECT_THAT([] { init({.timeout = -1}); }, refusal("number of seconds"));
  EXPECT_EQ(world.all_gather(at::ones({})).sum().item<int>(), world.size());
}

}  // namespace
}  // namespace refleet::tests
