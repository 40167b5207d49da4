#include "fleet/whole_file.h"

#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <format>
#include <fstream>
#include <random>
#include <stdexcept>
#include <system_error>

namespace refleet::detail {
namespace {

namespace fs = std::filesystem;

std::error_code last_error() {
  return {errno, std::generic_category()};
}

std::error_code write_bytes(const fs::path& path, const char* mode, std::string_view bytes) {
  std::FILE* file = std::fopen(path.c_str(), mode);
  if (file == nullptr) {
    return last_error();
  }
  // Pipes and devices answer fsync with EINVAL.
  const bool is_written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
                          std::fflush(file) == 0 && (fsync(fileno(file)) == 0 || errno == EINVAL);
  const std::error_code error = is_written ? std::error_code() : last_error();
  return std::fclose(file) == 0 || error ? error : last_error();
}

std::error_code write_and_rename(const fs::path& path, const fs::file_status& old,
                                 std::string_view bytes) {
  std::error_code error;
  const fs::path target = fs::exists(old) ? fs::canonical(path, error) : path;
  if (error) {
    return error;
  }
  std::random_device random;
  const fs::path draft =
      target.parent_path() / std::format(".refleet-{:x}{:x}", random(), random());
  error = write_bytes(draft, "wbx", bytes);
  if (!error && fs::exists(old)) {
    fs::permissions(draft, old.permissions(), error);
  }
  if (!error) {
    fs::rename(draft, target, error);
  }
  if (error) {
    std::remove(draft.c_str());
  }
  return error;
}

}  // namespace

std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  const auto refusal = [&](const std::string& reason) {
    return std::invalid_argument(std::format("cannot use '{}': {}", path.string(), reason));
  };
  const std::string too_large =
      std::format("it is larger than the limit of {} MiB", most_bytes >> 20U);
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
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  // A rename would put a plain file in the place of a pipe or a device.
  error = fs::exists(old) && !fs::is_regular_file(old) ? write_bytes(path, "wb", bytes)
                                                       : write_and_rename(path, old, bytes);
  if (error) {
    throw std::system_error(error, std::format("cannot write '{}'", path.string()));
  }
}

}  // namespace refleet::detail
