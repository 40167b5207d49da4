#include "base/whole_file.h"

#include <array>
#include <cerrno>
#include <fstream>
#include <stdexcept>
#include <system_error>

#include "base/draft_file.h"
#include "base/format.h"

namespace refleet::detail {

std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  const auto refusal = [&](const std::string& reason) {
    return std::invalid_argument(format("cannot use '{}': {}", path.string(), reason));
  };
  const std::string too_large = format("it is larger than the limit of {} MiB", most_bytes >> 20U);
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw refusal("it is a directory; name a file");
  }
  if (std::filesystem::is_regular_file(path, ignored) &&
      std::filesystem::file_size(path) > most_bytes) {
    throw refusal(too_large);
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) {
    throw refusal(std::generic_category().message(errno));
  }
  // In pieces, since a pipe has no size to ask for.
  std::string bytes;
  std::array<char, 1U << 16U> piece{};
  while (file.read(piece.data(), piece.size()).gcount() > 0) {
    bytes.append(piece.data(), file.gcount());
    if (bytes.size() > most_bytes) {
      throw refusal(too_large);
    }
  }
  if (file.bad()) {
    throw refusal("reading it failed");
  }
  return bytes;
}

void replace_whole_file(const std::filesystem::path& path, std::string_view bytes) {
  DraftFile draft(path);
  draft.write(bytes);
  draft.commit();
}

}  // namespace refleet::detail
