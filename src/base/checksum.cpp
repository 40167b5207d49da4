#include "base/checksum.h"

#include <array>
#include <bit>
#include <cstring>

namespace refleet::detail {

std::uint64_t checksum(std::string_view bytes) {
  const auto mix = [](std::uint64_t state, std::uint64_t word) {
    constexpr std::uint64_t kOdd = 0x9E3779B97F4A7C15;
    state = (state ^ word) * kOdd;
    return (state ^ (state >> 32U)) * kOdd;
  };
  // Four lanes, so that the products overlap. The last block is padded with zeros.
  std::array<std::uint64_t, 4> lanes{1, 2, 3, 4};
  for (std::size_t at = 0; at < bytes.size(); at += sizeof lanes) {
    std::array<std::uint64_t, 4> words{};
    if (bytes.size() - at >= sizeof words) {
      std::memcpy(words.data(), &bytes[at], sizeof words);
    } else {
      std::memcpy(words.data(), &bytes[at], bytes.size() - at);
    }
    for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
      lanes[lane] = std::rotl(mix(lanes[lane], words[lane]), 29);
    }
  }
  std::uint64_t sum = bytes.size();
  for (const std::uint64_t lane : lanes) {
    sum = std::rotl(mix(sum, lane), 29);
  }
  return sum;
}

}  // namespace refleet::detail
