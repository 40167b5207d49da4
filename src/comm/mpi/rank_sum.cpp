// The addition inside the MPI all-reduce, in a file of its own so that it is vectorised at -O3.
#include <algorithm>
#include <array>
#include <cstdint>
#include <stdexcept>

#include "base/format.h"
#include "comm/mpi/communicator.h"

namespace refleet::detail {
namespace {

/// Few enough running totals to stay in the first-level cache.
constexpr std::size_t kSumBlock = 512;

template <typename Item, typename Total = Item>
void add(std::span<const std::byte* const> addends, std::size_t bytes, std::byte* sum) {
  const std::size_t count = bytes / sizeof(Item);
  std::array<Total, kSumBlock> totals{};
  for (std::size_t first = 0; first < count; first += kSumBlock) {
    const std::size_t length = std::min(kSumBlock, count - first);
    std::copy_n(reinterpret_cast<const Item*>(addends.front()) + first, length, totals.begin());
    for (const std::byte* addend : addends.subspan(1)) {
      const Item* items = reinterpret_cast<const Item*>(addend) + first;
      for (std::size_t index = 0; index < length; ++index) {
        totals[index] += static_cast<Total>(items[index]);
      }
    }
    std::copy_n(totals.begin(), length, reinterpret_cast<Item*>(sum) + first);
  }
}

}  // namespace

void sum_in_order(c10::ScalarType dtype, std::span<const std::byte* const> addends,
                  std::size_t bytes, std::byte* sum) {
  switch (dtype) {
    case c10::kHalf:
      return add<c10::Half, float>(addends, bytes, sum);
    case c10::kBFloat16:
      return add<c10::BFloat16, float>(addends, bytes, sum);
    case c10::kFloat:
      return add<float>(addends, bytes, sum);
    case c10::kDouble:
      return add<double>(addends, bytes, sum);
    case c10::kChar:
    case c10::kByte:
      return add<std::uint8_t>(addends, bytes, sum);
    case c10::kInt:
      return add<std::uint32_t>(addends, bytes, sum);
    case c10::kLong:
      return add<std::uint64_t>(addends, bytes, sum);
    default:
      throw std::invalid_argument(format("cannot sum tensors of type {}", c10::toString(dtype)));
  }
}

}  // namespace refleet::detail
