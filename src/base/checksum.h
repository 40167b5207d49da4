// A quick checksum of bytes in host memory.
#pragma once

#include <cstdint>
#include <string_view>

namespace refleet::detail {

/// Detects accidental changes, but not forgery. The algorithm is part of the state file's format.
std::uint64_t checksum(std::string_view bytes);

}  // namespace refleet::detail
