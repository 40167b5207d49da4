#include "backend/cpu/top_k.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/arange.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

/// A float's bits without the sign. They are ordered as magnitudes are.
using Key = std::int32_t;
using Values = std::span<const float>;
using Positions = std::vector<std::int32_t>;

constexpr Key kLargestKey = std::numeric_limits<Key>::max();
constexpr std::int64_t kRow = 32;
constexpr std::int64_t kScanBlock = 32768;
constexpr std::int64_t kBlocksPerTask = 4;
constexpr std::int64_t kMostSamples = 16384;
constexpr std::int64_t kLeastStride = 64;

Key key_of(float value) {
  return std::bit_cast<Key>(value) & kLargestKey;
}

/// Appends the positions in one block whose keys are above `low` and at most `high`.
REFLEET_MULTIVERSION void scan_block(Values values, std::int64_t block, Key low, Key high,
                                     Positions& found) {
  const auto matches = [&](std::int64_t position) {
    const Key key = key_of(values[position]);
    return static_cast<std::uint32_t>(key > low) & static_cast<std::uint32_t>(key <= high);
  };
  const std::int64_t end = std::min(std::ssize(values), (block + 1) * kScanBlock);
  std::int64_t row = block * kScanBlock;
  for (; row + kRow <= end; row += kRow) {
    std::uint32_t hits = 0;
#pragma omp simd reduction(| : hits)
    for (int lane = 0; lane < kRow; ++lane) {
      hits |= matches(row + lane) << lane;
    }
    for (; hits != 0; hits &= hits - 1) {
      found.push_back(row + std::countr_zero(hits));
    }
  }
  for (; row < end; ++row) {
    if (matches(row) != 0) {
      found.push_back(row);
    }
  }
}

std::int64_t blocks_in(Values values) {
  return at::ceil_div(std::ssize(values), kScanBlock);
}

Positions all_above(Values values, Key threshold) {
  std::vector<Positions> parts(blocks_in(values));
  at::parallel_for(0, std::ssize(parts), kBlocksPerTask, [&](auto first, auto end) {
    for (std::int64_t block = first; block < end; ++block) {
      scan_block(values, block, threshold, kLargestKey, parts[first]);
    }
  });
  Positions found;
  for (const Positions& part : parts) {
    found.insert(found.end(), part.begin(), part.end());
  }
  return found;
}

Positions first_equal(Values values, Key key, std::int64_t most) {
  Positions found;
  for (std::int64_t block = 0; block < blocks_in(values) && std::ssize(found) < most; ++block) {
    scan_block(values, block, key - 1, key, found);
  }
  found.resize(std::min(most, std::ssize(found)));
  return found;
}

/// `rank` counts from 1. Reorders the keys.
Key ranked(std::vector<Key>& keys, std::int64_t rank) {
  std::ranges::nth_element(keys, keys.begin() + (rank - 1), std::greater());
  return keys[rank - 1];
}

/// Very probably a little below the smallest key that is wanted.
Key estimate_threshold(Values values, std::int64_t count) {
  const std::int64_t stride = std::max(kLeastStride, std::ssize(values) / kMostSamples);
  std::vector<Key> sample(std::ssize(values) / stride);
  for (std::int64_t i = 0; i < std::ssize(sample); ++i) {
    // Offsets step by the golden ratio, so that the sample does not follow a matrix's column.
    const std::int64_t fraction = static_cast<std::uint32_t>(i) * 0x9E3779B9U;
    sample[i] = key_of(values[(i * stride) + ((fraction * stride) >> 32)]);
  }
  const double expected = static_cast<double>(count) / static_cast<double>(stride);
  const auto rank = static_cast<std::int64_t>(expected + (4 * std::sqrt(expected)) + 4);
  return rank <= std::ssize(sample) ? ranked(sample, rank) : 0;
}

Key exact_threshold(Values values, std::int64_t count) {
  std::vector<Key> keys(values.size());
  std::ranges::transform(values, keys.begin(), key_of);
  return ranked(keys, count);
}

Positions largest_among(Values values, const Positions& candidates, std::int64_t count) {
  std::vector<Key> keys(candidates.size());
  std::ranges::transform(candidates, keys.begin(), [&](auto i) { return key_of(values[i]); });
  const Key least = ranked(keys, count);
  std::int64_t ties = std::count(keys.begin(), keys.begin() + count, least);
  Positions selected;
  selected.reserve(count);
  for (const std::int32_t position : candidates) {
    const Key key = key_of(values[position]);
    if (key > least || (key == least && ties-- > 0)) {
      selected.push_back(position);
    }
  }
  return selected;
}

/// Finds fewer than `count` if the threshold is too high. Entries that equal it are looked for only
/// when they are needed, since they can be nearly all: zeros, say.
Positions largest_from(Values values, Key threshold, std::int64_t count) {
  const Positions above = all_above(values, threshold);
  if (std::ssize(above) > count) {
    return largest_among(values, above, count);
  }
  const Positions ties = first_equal(values, threshold, count - std::ssize(above));
  Positions merged(above.size() + ties.size());
  std::ranges::merge(above, ties, merged.begin());
  return merged;
}

void check_arguments(const at::Tensor& values, std::int64_t count) {
  TORCH_CHECK_VALUE(
      values.dim() == 1 && values.is_contiguous() && values.scalar_type() == at::kFloat,
      "can select only from a flat, contiguous float32 tensor");
  TORCH_CHECK_VALUE(values.numel() <= std::numeric_limits<std::int32_t>::max(),
                    "int32 positions cannot address ", values.numel(), " entries");
  TORCH_CHECK_VALUE(count >= 0 && count <= values.numel(), "cannot select ", count, " of ",
                    values.numel(), " entries");
}

}  // namespace

at::Tensor largest_positions(const at::Tensor& values, std::int64_t count) {
  if (!values.is_cpu()) {
    return largest_positions_by_ops(values, count);
  }
  check_arguments(values, count);
  const at::Tensor result = at::detail::empty_cpu({count}, at::kInt);
  auto* positions = result.mutable_data_ptr<std::int32_t>();
  if (count == 0 || count == values.numel()) {
    std::iota(positions, positions + count, 0);
    return result;
  }
  const Values entries(values.const_data_ptr<float>(), values.numel());
  Positions found = largest_from(entries, estimate_threshold(entries, count), count);
  if (std::ssize(found) < count) {
    found = largest_from(entries, exact_threshold(entries, count), count);
  }
  std::ranges::copy(found, positions);
  return result;
}

at::Tensor largest_positions_by_ops(const at::Tensor& values, std::int64_t count) {
  check_arguments(values, count);
  // With the position in its lower half, no two keys are equal.
  const at::Tensor keys = values.abs().view(at::kInt).to(at::kLong).mul_(std::int64_t{1} << 32);
  keys.sub_(at::arange(keys.numel(), keys.options()));
  const auto [largest, positions] = keys.topk(count, 0, /*largest=*/true, /*sorted=*/false);
  return std::get<0>(positions.to(at::kInt).sort());
}

}  // namespace refleet::detail
