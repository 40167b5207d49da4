#include "recompute/offload.h"

#include <ATen/ops/empty.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <system_error>
#include <utility>

#include "base/format.h"

namespace refleet::detail {
namespace {

/// Regions share a file, since there may be more of them than a process may have descriptors.
constexpr std::int64_t kFullFileBytes = std::int64_t{1} << 30;
constexpr std::int64_t kFileBlockBytes = 4096;

std::string offload_folder() {
  for (const char* variable : {"REFLEET_OFFLOAD_DIR", "TMPDIR"}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder != '\0') {
      return folder;
    }
  }
  // Unlike /tmp, it is rarely in memory.
  return "/var/tmp";
}

class SpillFile {
 public:
  explicit SpillFile(std::string folder)
      : folder_(std::move(folder)),
        descriptor_(open(folder_.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC | O_EXCL, 0600)) {
    // Some network file systems have no nameless files.
    if (descriptor_ < 0 && errno == EOPNOTSUPP) {
      std::string name = folder_ + "/refleet-XXXXXX";
      descriptor_ = mkostemp(name.data(), O_CLOEXEC);
      if (descriptor_ >= 0) {
        unlink(name.c_str());
      }
    }
    if (descriptor_ < 0) {
      fail("create");
    }
    if (struct statfs system{};
        fstatfs(descriptor_, &system) == 0 && system.f_type == TMPFS_MAGIC) {
      TORCH_WARN_ONCE("offloading to ", folder_, " saves no memory, because that folder is itself ",
                      "in memory. Set REFLEET_OFFLOAD_DIR to a folder on a disk.");
    }
  }
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile() { close(descriptor_); }

  /// A file with room. It is closed, and so deleted, with the last thing stored in it.
  static std::shared_ptr<SpillFile> current() {
    static std::mutex mutex;
    static std::weak_ptr<SpillFile> latest;
    const std::scoped_lock lock(mutex);
    std::shared_ptr<SpillFile> file = latest.lock();
    if (std::string folder = offload_folder(); !file || file->end_ >= kFullFileBytes ||
                                               file->folder_ != folder ||
                                               file->owner_ != getpid()) {
      latest = file = std::make_shared<SpillFile>(std::move(folder));
    }
    return file;
  }

  std::int64_t reserve(std::int64_t bytes) {
    return end_.fetch_add((bytes + kFileBlockBytes - 1) / kFileBlockBytes * kFileBlockBytes);
  }

  /// `transfer` is pread or pwrite.
  template <typename Byte, typename Transfer>
  void move(std::span<Byte> bytes, std::int64_t offset, Transfer transfer, const char* verb) const {
    while (!bytes.empty()) {
      errno = EIO;
      const ssize_t count = transfer(descriptor_, bytes.data(), bytes.size(), offset);
      if (count > 0) {
        bytes = bytes.subspan(count);
        offset += count;
      } else if (errno != EINTR) {
        fail(verb);
      }
    }
  }

  /// Where the file system cannot, the space goes with the file.
  void release(std::int64_t offset, std::int64_t bytes) const {
    if (owner_ == getpid()) {
      fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
    }
  }

 private:
  [[noreturn]] void fail(const char* verb) const {
    const std::string reason = std::generic_category().message(errno);
    throw std::runtime_error(
        format("cannot {} an offload file in '{}': {}. Set REFLEET_OFFLOAD_DIR to a folder on "
               "a disk with room.",
               verb, folder_, reason));
  }

  std::string folder_;
  int descriptor_;
  pid_t owner_ = getpid();
  std::atomic<std::int64_t> end_ = 0;
};

class Spilled {
 public:
  explicit Spilled(const at::Tensor& bytes)
      : file_(SpillFile::current()), size_(bytes.numel()), offset_(file_->reserve(size_)) {
    file_->move(std::span(bytes.const_data_ptr<std::uint8_t>(), size_), offset_, pwrite, "write");
  }
  Spilled(const Spilled&) = delete;
  Spilled& operator=(const Spilled&) = delete;
  ~Spilled() { file_->release(offset_, size_); }

  [[nodiscard]] at::Tensor load() const {
    at::Tensor bytes = at::empty({size_}, at::kByte);
    file_->move(std::span(bytes.mutable_data_ptr<std::uint8_t>(), size_), offset_, pread, "read");
    return bytes;
  }

 private:
  std::shared_ptr<SpillFile> file_;
  std::int64_t size_;
  std::int64_t offset_;
};

}  // namespace

Unpacker offload(const at::Tensor& bytes) {
  if (bytes.is_cpu()) {
    return [spilled = std::make_shared<Spilled>(bytes)] { return spilled->load(); };
  }
  // Neither copy needs a wait, since a replay starts on the stream that its first run did.
  const at::Tensor host = at::empty(bytes.sizes(), at::dtype(at::kByte).pinned_memory(true));
  host.copy_(bytes, /*non_blocking=*/true);
  return [host, device = bytes.device()] { return host.to(device, /*non_blocking=*/true); };
}

}  // namespace refleet::detail
