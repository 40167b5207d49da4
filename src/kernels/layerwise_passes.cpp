#include "kernels/layerwise_passes.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/cloned.h"

namespace refleet::detail {
namespace {

// These two fix the order of every sum, so changing either changes the results' last bits.
constexpr std::int64_t kLanes = 16;
constexpr std::int64_t kBlock = 16384;
constexpr std::int64_t kBlocksPerTask = 2;

struct Pair {
  double weight = 0;
  double direction = 0;
};

template <typename PairAt>
[[gnu::always_inline]] inline Pair sum_squares(std::int64_t begin, std::int64_t end,
                                               const PairAt& pair_at) {
  std::array<double, kLanes> weights{};
  std::array<double, kLanes> directions{};
  const auto add = [&](std::int64_t row, std::int64_t lane) {
    const auto [weight, direction] = pair_at(row + lane);
    weights[lane] += weight * weight;
    directions[lane] += direction * direction;
  };
  std::int64_t row = begin;
  for (; row + kLanes <= end; row += kLanes) {
#pragma omp simd
    for (std::int64_t lane = 0; lane < kLanes; ++lane) {
      add(row, lane);
    }
  }
  for (std::int64_t lane = 0; row + lane < end; ++lane) {
    add(row, lane);
  }
  return {.weight = std::accumulate(weights.begin(), weights.end(), 0.0),
          .direction = std::accumulate(directions.begin(), directions.end(), 0.0)};
}

// The loops take their operands by value: the compiler then knows that no store changes them.
REFLEET_CLONED Pair measure_lars(LarsPasses lars, std::int64_t begin, std::int64_t end) {
  return sum_squares(begin, end, [&](std::int64_t i) {
    return Pair{.weight = lars.weight[i], .direction = lars.gradient[i]};
  });
}

REFLEET_CLONED void move_lars(LarsPasses lars, float rate, std::int64_t begin, std::int64_t end) {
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

REFLEET_CLONED Pair measure_lamb(LambPasses lamb, std::int64_t begin, std::int64_t end) {
  return sum_squares(begin, end, [&](std::int64_t i) {
    const float weight = lamb.weight[i];
    const float gradient = lamb.gradient[i];
    const float mean = (lamb.beta1 * lamb.mean[i]) + (lamb.gain1 * gradient);
    const float square = (lamb.beta2 * lamb.mean_square[i]) + (lamb.gain2 * gradient * gradient);
    lamb.mean[i] = mean;
    lamb.mean_square[i] = square;
    return Pair{.weight = weight, .direction = direction_of(lamb, weight, mean, square)};
  });
}

REFLEET_CLONED void move_lamb(LambPasses lamb, float rate, std::int64_t begin, std::int64_t end) {
#pragma omp simd
  for (std::int64_t i = begin; i < end; ++i) {
    lamb.weight[i] -= rate * direction_of(lamb, lamb.weight[i], lamb.mean[i], lamb.mean_square[i]);
  }
}

std::int64_t blocks_in(std::int64_t size) {
  return (size + kBlock - 1) / kBlock;
}

template <typename Passes, typename Loop>
Norms measure_blocks(const Passes& passes, Loop loop) {
  std::vector<Pair> sums(blocks_in(passes.size));
  at::parallel_for(0, std::ssize(sums), kBlocksPerTask, [&](auto first, auto end) {
    for (std::int64_t block = first; block < end; ++block) {
      sums[block] = loop(passes, block * kBlock, std::min(passes.size, (block + 1) * kBlock));
    }
  });
  Pair total;
  for (const Pair& sum : sums) {
    total.weight += sum.weight;
    total.direction += sum.direction;
  }
  return {.weight = std::sqrt(total.weight), .direction = std::sqrt(total.direction)};
}

/// Goes backwards, to start with the blocks that measuring left in each thread's cache.
template <typename Passes, typename Loop>
void move_blocks(const Passes& passes, float rate, Loop loop) {
  at::parallel_for(0, blocks_in(passes.size), kBlocksPerTask, [&](auto first, auto end) {
    for (std::int64_t block = end - 1; block >= first; --block) {
      loop(passes, rate, block * kBlock, std::min(passes.size, (block + 1) * kBlock));
    }
  });
}

}  // namespace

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
