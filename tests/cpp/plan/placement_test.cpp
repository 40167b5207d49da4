#include "plan/placement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "plan/random.h"

namespace refleet::detail::plan {
namespace {

bool overlap(std::int64_t first, std::int64_t end, std::int64_t other_first,
             std::int64_t other_end) {
  return first < other_end && other_first < end;
}

TEST(Placement, KeepsLiveBlocksApartAndWastesLittle) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    Random random(seed);
    std::vector<Block> blocks;
    std::vector<Bytes> live(400);
    for (std::int64_t start = 0; start < 200; ++start) {
      const Block& block = blocks.emplace_back(Bytes{16} << random.below(5), start,
                                               start + 1 + random.below(2 << random.below(7)));
      for (std::int64_t time = start; time < block.end; ++time) {
        live[time] += block.bytes;
      }
    }
    const auto [offsets, height] = place(blocks);
    EXPECT_LE(height, std::ranges::max(live) * 5 / 4);
    for (std::size_t one = 0; one < blocks.size(); ++one) {
      const Bytes end = offsets[one] + blocks[one].bytes;
      ASSERT_LE(end, height);
      for (std::size_t other = 0; other < one; ++other) {
        ASSERT_FALSE(
            overlap(blocks[one].start, blocks[one].end, blocks[other].start, blocks[other].end) &&
            overlap(offsets[one], end, offsets[other], offsets[other] + blocks[other].bytes));
      }
    }
  }
}

}  // namespace
}  // namespace refleet::detail::plan
