#include "backend/cpu/layerwise_kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numeric>
#include <vector>

#include "backend/cpu/multiversion.h"

namespace refleet::detail {
namespace {

// These two fix the order of every sum, so changing either changes the results' last bits.
constexpr std::int64_t kNormLanes = 16;
constexpr std::int64_t kNormBlock = 16384;
constexpr std::int64_t kNormBlocksPerTask = 2;
// LAMB sums a strip's squares apart from its divisions, which would otherwise hold them up.
constexpr std::int64_t kStrip = 256;
constexpr std::int64_t kPrefetchDistance = 512;
constexpr std::int64_t kCachedDirections = 128 * kNormBlock;

/// Sums the squares of the weight and of the direction. A total holds both norms squared.
class LaneSums {
 public:
  /// Adds at most kNormLanes elements of each.
  [[gnu::always_inline]] void add(const float* weight, const float* direction, std::int64_t left) {
    if (left >= kNormLanes) {
#pragma omp simd
      for (std::int64_t lane = 0; lane < kNormLanes; ++lane) {
        add_to(lane, weight[lane], direction[lane]);
      }
    } else {
      for (std::int64_t lane = 0; lane < left; ++lane) {
        add_to(lane, weight[lane], direction[lane]);
      }
    }
  }

  [[nodiscard]] Norms total() const {
    return {.weight = std::accumulate(weights_.begin(), weights_.end(), 0.0),
            .direction = std::accumulate(directions_.begin(), directions_.end(), 0.0)};
  }

 private:
  [[gnu::always_inline]] void add_to(std::int64_t lane, double weight, double direction) {
    weights_[lane] += weight * weight;
    directions_[lane] += direction * direction;
  }

  std::array<double, kNormLanes> weights_{};
  std::array<double, kNormLanes> directions_{};
};

[[gnu::always_inline]] inline void prefetch(std::int64_t row, std::int64_t size,
                                            const auto*... arrays) {
  const std::int64_t ahead = std::min(row + kPrefetchDistance, size - 1);
  (__builtin_prefetch(arrays + ahead), ...);
}

// The loops take their operands by value: the compiler then knows that no store changes them.
REFLEET_MULTIVERSION Norms measure_lars(LarsPasses lars, std::int64_t begin, std::int64_t end) {
  LaneSums sums;
  for (std::int64_t row = begin; row < end; row += kNormLanes) {
    prefetch(row, lars.size, lars.weight, lars.gradient);
    sums.add(lars.weight + row, lars.gradient + row, end - row);
  }
  return sums.total();
}

REFLEET_MULTIVERSION void move_lars(LarsPasses lars, float rate, std::int64_t begin,
                                    std::int64_t end) {
#pragma omp simd
  for (std::int64_t i = begin; i < end; ++i) {
    const float direction = lars.gradient[i] + (lars.weight_decay * lars.weight[i]);
    const float velocity = (lars.momentum * lars.velocity[i]) + (rate * direction);
    lars.velocity[i] = velocity;
    lars.weight[i] -= velocity;
  }
}

[[gnu::always_inline]] inline float direction_of(const LambPasses& lamb, float weight, float mean,
                                                 float mean_square) {
  return (mean * lamb.correction1 / (std::sqrt(mean_square * lamb.correction2) + lamb.eps)) +
         (lamb.weight_decay * weight);
}

REFLEET_MULTIVERSION Norms measure_lamb(LambPasses lamb, std::int64_t begin, std::int64_t end) {
  LaneSums sums;
  std::array<float, kStrip> uncached{};
  for (std::int64_t strip = begin; strip < end; strip += kStrip) {
    const std::int64_t stop = std::min(end, strip + kStrip);
    float* directions = begin < kCachedDirections ? lamb.cache + strip : uncached.data();
#pragma omp simd
    for (std::int64_t i = strip; i < stop; ++i) {
      const float gradient = lamb.gradient[i];
      const float mean = (lamb.beta1 * lamb.mean[i]) + (lamb.gain1 * gradient);
      const float square = (lamb.beta2 * lamb.mean_square[i]) + (lamb.gain2 * gradient * gradient);
      lamb.mean[i] = mean;
      lamb.mean_square[i] = square;
      directions[i - strip] = direction_of(lamb, lamb.weight[i], mean, square);
    }
    for (std::int64_t row = strip; row < stop; row += kNormLanes) {
      prefetch(row, lamb.size, lamb.weight, lamb.gradient, lamb.mean, lamb.mean_square);
      sums.add(lamb.weight + row, directions + (row - strip), stop - row);
    }
  }
  return sums.total();
}

REFLEET_MULTIVERSION void move_lamb(LambPasses lamb, float rate, std::int64_t begin,
                                    std::int64_t end) {
  if (begin < kCachedDirections) {
#pragma omp simd
    for (std::int64_t i = begin; i < end; ++i) {
      lamb.weight[i] -= rate * lamb.cache[i];
    }
    return;
  }
#pragma omp simd
  for (std::int64_t i = begin; i < end; ++i) {
    lamb.weight[i] -= rate * direction_of(lamb, lamb.weight[i], lamb.mean[i], lamb.mean_square[i]);
  }
}

template <typename Passes, typename Loop>
Norms measure_blocks(const Passes& passes, Loop loop) {
  std::vector<Norms> sums(at::ceil_div(passes.size, kNormBlock));
  at::parallel_for(0, std::ssize(sums), kNormBlocksPerTask, [&](auto first, auto end) {
    for (std::int64_t block = first; block < end; ++block) {
      sums[block] =
          loop(passes, block * kNormBlock, std::min(passes.size, (block + 1) * kNormBlock));
    }
  });
  Norms squares;
  for (const Norms& sum : sums) {
    squares.weight += sum.weight;
    squares.direction += sum.direction;
  }
  return {.weight = std::sqrt(squares.weight), .direction = std::sqrt(squares.direction)};
}

/// Goes backwards, to start with the blocks that measuring left in each thread's cache.
template <typename Passes, typename Loop>
void move_blocks(const Passes& passes, float rate, Loop loop) {
  const std::int64_t blocks = at::ceil_div(passes.size, kNormBlock);
  at::parallel_for(0, blocks, kNormBlocksPerTask, [&](auto first, auto end) {
    for (std::int64_t block = end - 1; block >= first; --block) {
      loop(passes, rate, block * kNormBlock, std::min(passes.size, (block + 1) * kNormBlock));
    }
  });
}

}  // namespace

float* direction_cache() {
  thread_local const auto cache =
      std::make_unique_for_overwrite<std::array<float, kCachedDirections>>();
  return cache->data();
}

Norms LarsPasses::measure() const {
  return measure_blocks(*this, &measure_lars);
}
void LarsPasses::move(float rate) const {
  move_blocks(*this, rate, &move_lars);
}
Norms LambPasses::measure() const {
  return measure_blocks(*this, &measure_lamb);
}
void LambPasses::move(float rate) const {
  move_blocks(*this, rate, &move_lamb);
}

}  // namespace refleet::detail
