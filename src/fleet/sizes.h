// Sizes and budgets as people write them.
#pragma once

#include <cstdint>
#include <string>

namespace refleet::detail {

/// As in "1.5 GiB".
std::string format_bytes(std::int64_t bytes);

/// Rounded up.
std::int64_t percent_of(std::int64_t bytes, double percent);

}  // namespace refleet::detail
