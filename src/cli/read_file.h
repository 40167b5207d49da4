#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace refleet::cli {

/// As plain_text() gives it. Throws std::invalid_argument if it is missing, unreadable, empty or
/// too large.
std::string read_file(const std::filesystem::path& path, std::uint64_t most_bytes);

}  // namespace refleet::cli
