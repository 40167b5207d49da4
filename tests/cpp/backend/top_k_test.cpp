#include "backend/cpu/top_k.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

namespace refleet::detail {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void expect_as_a_stable_sort(const at::Tensor& values) {
  const at::Tensor order = values.abs().argsort(/*stable=*/true, 0, /*descending=*/true);
  const std::int64_t size = values.numel();
  for (const std::int64_t count : {size / 1000, size / 100, size / 3, size - 1, size}) {
    SCOPED_TRACE(testing::Message() << count << " of " << size);
    const at::Tensor expected = std::get<0>(order.slice(0, 0, count).to(at::kInt).sort());
    EXPECT_TRUE(largest_positions(values, count).equal(expected));
    EXPECT_TRUE(largest_positions_by_ops(values, count).equal(expected));
  }
}

TEST(Largest, MatchesAStableSortAtAnyLength) {
  at::manual_seed(0);
  for (const std::int64_t size : {1, 2, 31, 32, 33, 1000, 16'384, 32'769, 200'003}) {
    expect_as_a_stable_sort(at::randn({size}));
  }
}

TEST(Largest, GivesTiesToTheEarlierEntry) {
  at::manual_seed(0);
  constexpr std::int64_t kSize = 70'001;
  expect_as_a_stable_sort(at::zeros({kSize}));
  expect_as_a_stable_sort(at::randn({kSize}).sign());
  expect_as_a_stable_sort(at::randn({kSize}).mul(4).round());
  // Zeros of both signs, and a few subnormal numbers.
  expect_as_a_stable_sort(at::randn({kSize}).mul(1e-40).mul(at::rand({kSize}).lt(0.0005)));
  expect_as_a_stable_sort(at::arange(kSize, at::kFloat));
}

TEST(Largest, SurvivesASampleThatMisleads) {
  // These are the positions that the kernel samples. They hold the largest entries, then the least.
  at::manual_seed(0);
  const at::Tensor rows = at::arange(256);
  const at::Tensor sampled =
      rows * 64 + rows.mul(0x9E3779B9L).remainder(1L << 32).floor_divide(1 << 26);
  const at::Tensor values = at::rand({256 * 64});
  expect_as_a_stable_sort(values.index_copy(0, sampled, at::rand({256}) + 2));
  expect_as_a_stable_sort(values.index_fill(0, sampled, 0));
}

TEST(Largest, RefusesWhatItCannotAnswer) {
  EXPECT_THAT([] { largest_positions(at::ones({3}), 4); },
              ThrowsMessage<c10::ValueError>(HasSubstr("4 of 3")));
  EXPECT_THAT([] { largest_positions(at::ones({3}, at::kDouble), 1); },
              ThrowsMessage<c10::ValueError>(HasSubstr("float32")));
}

}  // namespace
}  // namespace refleet::detail
