// Draws dropout masks faster than ATen's serial Bernoulli kernel, with the same outcomes. It runs
// the generator's Mersenne twister on whole vectors.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <mutex>
#include <span>

namespace refleet::detail {

/// Locks the generator while it lives, and leaves it in the state that ATen's kernel would.
class BulkDraws {
 public:
  static constexpr std::size_t kMaxAtOnce = 1024;

  /// Whether this build of ATen draws the same numbers. With MKL it may seed another generator.
  static bool matches_aten();

  BulkDraws(const std::optional<at::Generator>& generator, double probability);
  BulkDraws(const BulkDraws&) = delete;
  BulkDraws& operator=(const BulkDraws&) = delete;
  ~BulkDraws();

  /// Fills at most kMaxAtOnce outcomes with ones and zeros.
  void fill(std::span<std::uint32_t> outcomes);

 private:
  at::CPUGeneratorImpl& generator_;
  std::scoped_lock<std::mutex> lock_;
  at::mt19937_data_pod engine_;
  std::int64_t threshold_;
};

}  // namespace refleet::detail
