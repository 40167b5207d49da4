// Sizes and budgets as people write them.
#pragma once

#include <cstdint>
#include <string>

#include "base/format.h"

namespace refleet::detail {

/// "auto" leaves the rest of what is free to the optimizer and to fragmentation.
inline constexpr double kAutoPercent = 90;

/// As in "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

inline std::string format_size(double bytes) {
  return format_bytes(static_cast<std::int64_t>(bytes));
}

inline std::string format_duration(double seconds) {
  return format("{:.1f} ms", 1e3 * seconds);
}

/// Rounded up.
std::int64_t percent_of(std::int64_t bytes, double percent);

}  // namespace refleet::detail
