// Reads the user's text files, and makes their content safe to print.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace refleet::cli {

/// Reads and decodes a file (see plain_text()). Throws std::invalid_argument if it is missing,
/// unreadable, empty or too large.
std::string read_file(const std::filesystem::path& path, std::uint64_t most_bytes);

/// Replaces control characters and bytes that are not UTF-8, which could steer a terminal.
std::string printable(std::string_view bytes);

}  // namespace refleet::cli
