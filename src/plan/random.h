// Random numbers that are the same with every standard library, so that plans are too.
#pragma once

#include <cstdint>
#include <random>
#include <vector>

namespace refleet::detail::plan {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t bits() { return engine_(); }
  /// Uniform in [0, 1).
  double unit() { return static_cast<double>(bits() >> 11U) * 0x1p-53; }
  /// Uniform in [0, count).
  std::int32_t below(std::int64_t count) {
    return static_cast<std::int32_t>(unit() * static_cast<double>(count));
  }
  bool chance(double probability) { return unit() < probability; }
  template <typename T>
  const T& pick(const std::vector<T>& items) {
    return items[below(std::ssize(items))];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace refleet::detail::plan
