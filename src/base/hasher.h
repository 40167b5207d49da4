// A hash of numbers and strings that is the same in every process, so that it can be stored.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/checksum.h"

namespace refleet::detail {

class Hasher {
 public:
  template <typename... Items>
  Hasher& add(const Items&... items) {
    (mix(items), ...);
    return *this;
  }

  [[nodiscard]] std::uint64_t value() const { return state_; }

 private:
  template <std::integral Number>
  void mix(Number number) {
    constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
    state_ = (state_ ^ static_cast<std::uint64_t>(number)) * kOdd;
    state_ = (state_ ^ (state_ >> 32U)) * kOdd;
  }

  void mix(std::string_view text) { mix(checksum(text)); }

  void mix(std::span<const std::int64_t> numbers) {
    mix(numbers.size());
    for (const std::int64_t number : numbers) {
      mix(number);
    }
  }

  std::uint64_t state_ = 1;
};

}  // namespace refleet::detail
