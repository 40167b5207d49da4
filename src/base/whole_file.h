// Reads or replaces a whole file in one call.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace refleet::detail {

/// Throws std::invalid_argument if the file is missing, unreadable or too large.
std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes);

/// Atomic: readers see the old bytes or the new, even while several processes write. A symlink is
/// followed, and permissions are kept. Throws std::system_error.
void replace_whole_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace refleet::detail
