#include "base/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <random>
#include <stdexcept>
#include <system_error>

#include "base/format.h"

namespace refleet::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftPrefix = ".refleet-";

template <typename Action>
void with_descriptor(const fs::path& path, const Action& action) {
  if (const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
      descriptor >= 0) {
    action(descriptor);
    close(descriptor);
  }
}

}  // namespace

DraftFile::DraftFile(const fs::path& path) : target_(path) {
  std::error_code ignored;
  const fs::file_status old = fs::status(path, ignored);
  if (fs::exists(old) && !fs::is_regular_file(old)) {
    check_errno((file_ = std::fopen(path.c_str(), "wbe")) != nullptr);
    return;
  }
  target_ = fs::exists(old) ? fs::canonical(path) : path;
  std::random_device random;
  draft_ = target_.parent_path() / format("{}{:x}{:x}", kDraftPrefix, random(), random());
  check_errno((file_ = std::fopen(draft_.c_str(), "wbxe")) != nullptr);
  // The lock tells remove_abandoned() that the writer is alive.
  flock(fileno(file_), LOCK_EX);
  if (fs::exists(old)) {
    fs::permissions(draft_, old.permissions(), ignored);
  }
}

DraftFile::~DraftFile() {
  std::fclose(file_);
  if (!draft_.empty()) {
    std::remove(draft_.c_str());
  }
}

void DraftFile::remove_abandoned(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with(kDraftPrefix)) {
      with_descriptor(entry.path(), [&](int descriptor) {
        if (flock(descriptor, LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK) {
          std::remove(entry.path().c_str());
        }
      });
    }
  }
}

void DraftFile::check_errno(bool succeeded) const {
  if (!succeeded) {
    const int error = errno;
    throw std::system_error(error, std::generic_category(),
                            format("cannot write '{}'", target_.string()));
  }
}

void DraftFile::write(std::string_view bytes) {
  check_errno(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size());
}

void DraftFile::commit() {
  // Pipes and devices answer fsync with EINVAL.
  check_errno(std::fflush(file_) == 0 && (fsync(fileno(file_)) == 0 || errno == EINVAL));
  if (!draft_.empty()) {
    check_errno(std::rename(draft_.c_str(), target_.c_str()) == 0);
    draft_.clear();
    with_descriptor(target_.parent_path() / ".", fsync);
  }
}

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

std::filesystem::path cache_folder(std::string_view name) {
  for (const auto& [variable, below] : {std::pair{"REFLEET_CACHE", ""},
                                        {"XDG_CACHE_HOME", "refleet"},
                                        {"HOME", ".cache/refleet"}}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder != '\0') {
      return std::filesystem::path(folder) / below / name;
    }
  }
  return {};
}

}  // namespace refleet::detail
