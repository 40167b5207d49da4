// Where offloaded inputs go. Files have no name, so not even a kill can leave one behind.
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
#include "recompute/moved_inputs.h"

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

  /// A file that is not full. It is closed, and so deleted, with the last thing stored in it.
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

  /// Frees the disk space. Where the file system cannot, it is freed with the file.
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

Unpacker spill_to_file(const at::Tensor& bytes) {
  const std::shared_ptr<SpillFile> file = SpillFile::current();
  const std::int64_t size = bytes.numel();
  const std::int64_t offset = file->reserve(size);
  file->move(std::span(bytes.const_data_ptr<std::uint8_t>(), size), offset, pwrite, "write");
  const std::shared_ptr<void> space(nullptr,
                                    [=](void* /*nothing*/) { file->release(offset, size); });
  return [file, size, offset, space] {
    at::Tensor loaded = at::empty({size}, at::kByte);
    file->move(std::span(loaded.mutable_data_ptr<std::uint8_t>(), size), offset, pread, "read");
    return loaded;
  };
}

}  // namespace

Unpacker offload(const at::Tensor& bytes) {
  if (bytes.is_cpu()) {
    return spill_to_file(bytes);
  }
  // Neither copy needs a wait, since a replay starts on the stream that its first run did.
  const at::Tensor host = at::empty(bytes.sizes(), at::dtype(at::kByte).pinned_memory(true));
  host.copy_(bytes, /*non_blocking=*/true);
  return [host, device = bytes.device()] { return host.to(device, /*non_blocking=*/true); };
}

}  // namespace refleet::detail
