#include "plan/placement.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace refleet::detail::plan {
namespace {

struct Placed {
  Bytes offset;
  Block block;
};

/// In order of falling size * lifetime^weight, each block takes the lowest gap that stays free.
Placement first_fit(std::span<const Block> blocks, double weight_of_lifetime) {
  std::vector<double> priorities;
  for (const Block& block : blocks) {
    priorities.push_back(
        static_cast<double>(block.bytes) *
        std::pow(static_cast<double>(block.end - block.start), weight_of_lifetime));
  }
  std::vector<std::size_t> order(blocks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t at) { return priorities[at]; });

  Placement placement{.offsets = std::vector<Bytes>(blocks.size())};
  std::vector<Placed> placed;
  for (const std::size_t index : order) {
    const Block& block = blocks[index];
    Bytes offset = 0;
    for (const Placed& other : placed) {
      if (other.offset >= offset + block.bytes) {
        break;
      }
      if (other.block.start < block.end && block.start < other.block.end) {
        offset = std::max(offset, other.offset + other.block.bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::offset),
                  {.offset = offset, .block = block});
    placement.offsets[index] = offset;
    placement.height = std::max(placement.height, offset + block.bytes);
  }
  return placement;
}

}  // namespace

Placement place(std::span<const Block> blocks) {
  return std::ranges::min(
      {first_fit(blocks, 0), first_fit(blocks, 0.3), first_fit(blocks, 1), first_fit(blocks, 4)},
      {}, &Placement::height);
}

}  // namespace refleet::detail::plan
