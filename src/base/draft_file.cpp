#include "base/draft_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <random>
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

}  // namespace refleet::detail
