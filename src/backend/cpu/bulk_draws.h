// The draws of ATen's serial Bernoulli kernel, with its Mersenne twister run on whole vectors.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <mutex>
#include <span>

namespace refleet::detail {

/// Holds the generator for its lifetime, and leaves it where ATen's kernel would.
class BulkDraws {
 public:
  static constexpr std::size_t kMostAtOnce = 1024;

  /// Whether ATen draws so here. With MKL it may seed another generator instead.
  static bool equal_atens();

  BulkDraws(const std::optional<at::Generator>& generator, double probability);
  BulkDraws(const BulkDraws&) = delete;
  BulkDraws& operator=(const BulkDraws&) = delete;
  ~BulkDraws();

  /// With ones and zeros.
  void fill(std::span<std::uint32_t> outcomes);

 private:
  at::CPUGeneratorImpl& generator_;
  std::scoped_lock<std::mutex> lock_;
  at::mt19937_data_pod engine_;
  std::int64_t threshold_;
};

}  // namespace refleet::detail
