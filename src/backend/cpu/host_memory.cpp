#include "backend/cpu/host_memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "backend/memory_meter.h"

namespace refleet::detail {
namespace {

/// The number that follows the word `label`, or with no label the file's first word.
std::optional<std::int64_t> read_number(const std::filesystem::path& path,
                                        std::string_view label = {}) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  std::int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

struct ControlGroupFiles {
  std::string_view controller;
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;
};

std::int64_t free_in_control_groups(const ControlGroupFiles& files) {
  std::int64_t least = kUnlimitedBytes;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::size_t found = line.find(files.controller);
    if (found == std::string::npos) {
      continue;
    }
    for (std::filesystem::path group = line.substr(found + files.controller.size());;
         group = group.parent_path()) {
      const std::filesystem::path folder = files.mount / group.relative_path();
      if (const auto limit = read_number(folder / files.limit)) {
        const std::int64_t used =
            read_number(folder / files.usage).value_or(0) -
            read_number(folder / "memory.stat", files.reclaimable).value_or(0);
        least = std::min(least, *limit - std::max<std::int64_t>(used, 0));
      }
      if (!group.has_relative_path()) {
        break;
      }
    }
  }
  return least;
}

/// `usage` is the line of /proc/self/status that the limit applies to.
std::int64_t free_under_limit(decltype(RLIMIT_DATA) resource, std::string_view usage) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || std::cmp_greater(limit.rlim_cur, kUnlimitedBytes)) {
    return kUnlimitedBytes;
  }
  const std::int64_t used = read_number("/proc/self/status", usage).value_or(0) * 1024;
  return std::max<std::int64_t>(static_cast<std::int64_t>(limit.rlim_cur) - used, 0);
}

}  // namespace

std::int64_t available_host_memory() {
  const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  if (!kibibytes) {
    throw std::invalid_argument(
        "the memory budget \"auto\" needs /proc/meminfo, which cannot be read; name a size "
        "instead");
  }
  return std::min({*kibibytes * 1024, free_under_limit(RLIMIT_DATA, "VmData:"),
                   free_under_limit(RLIMIT_AS, "VmSize:"),
                   free_in_control_groups({.controller = "0::",
                                           .mount = "/sys/fs/cgroup",
                                           .limit = "memory.max",
                                           .usage = "memory.current",
                                           .reclaimable = "inactive_file"}),
                   free_in_control_groups({.controller = ":memory:",
                                           .mount = "/sys/fs/cgroup/memory",
                                           .limit = "memory.limit_in_bytes",
                                           .usage = "memory.usage_in_bytes",
                                           .reclaimable = "total_inactive_file"})});
}

#ifdef __GLIBC__
namespace {

constexpr std::int64_t kMinCheckedBlockBytes = 256 << 10;
/// Without some slack, a step that sits at its budget would trim at every block.
constexpr std::int64_t kSlackDivisor = 100;
/// A trim visits every hole in the heap, and each new shape leaves more: oneDNN caches small blocks
/// between them. So it must have enough to give back.
constexpr std::int64_t kLeastSlackBytes = 12 << 20;

bool user_set_trim_threshold() {
  const char* tunables = std::getenv("GLIBC_TUNABLES");
  return std::getenv("MALLOC_TRIM_THRESHOLD_") != nullptr ||
         (tunables != nullptr &&
          std::string_view(tunables).find("trim_threshold") != std::string_view::npos);
}

std::int64_t resident_bytes() {
  std::int64_t mapped_pages = 0;
  std::int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * getpagesize();
}

std::int64_t untouched_bytes(void* block, std::int64_t bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  auto space = static_cast<std::size_t>(bytes);
  std::align(page, page, block, space);
  std::vector<unsigned char> pages(space / page);
  if (mincore(block, pages.size() * page, pages.data()) != 0) {
    return bytes;
  }
  return std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1U) == 0; }) *
         getpagesize();
}

}  // namespace

void trim_heap() {
  if (!user_set_trim_threshold()) {
    malloc_trim(0);
  }
}

bool heap_keeps(std::int64_t bytes) {
  const char* threshold = std::getenv("MALLOC_TRIM_THRESHOLD_");
  const char* mappings = std::getenv("MALLOC_MMAP_MAX_");
  return threshold != nullptr && mappings != nullptr && std::string_view(mappings) == "0" &&
         std::strtoll(threshold, nullptr, 0) >= bytes;
}

void trim_heap_if_grown() {
  constexpr std::int64_t kSlackBytes = 8 << 20;
  static std::atomic<std::int64_t> least_resident = 0;
  if (const std::int64_t resident = resident_bytes(); resident > least_resident + kSlackBytes) {
    trim_heap();
    least_resident = resident_bytes();
  } else if (resident < least_resident) {
    least_resident = resident;
  }
}

void ResidentLimit::admit(void* block, std::int64_t bytes, std::int64_t live, std::int64_t peak) {
  static const bool is_disabled = user_set_trim_threshold();
  // What the process held beside a step's tensors when its heap was last trimmed.
  static std::atomic<std::int64_t> baseline = 0;
  if (is_disabled || limit_ == kUnlimitedBytes || bytes < kMinCheckedBlockBytes) {
    return;
  }
  if (resident_at_start_ == 0) {
    resident_at_start_ = resident_bytes();
    baseline = std::min<std::int64_t>(baseline, resident_at_start_);
  }
  const std::int64_t growth = untouched_bytes(block, bytes);
  if (growth == 0) {
    return;
  }
  const std::int64_t allowed = std::max(limit_, peak);
  const std::int64_t resident = resident_bytes() + growth;
  const std::int64_t slack = kLeastSlackBytes + (allowed / kSlackDivisor);
  if (resident > resident_at_start_ && resident - baseline - slack > allowed) {
    malloc_trim(0);
    resident_at_start_ = resident_bytes();
    baseline = resident_at_start_ + growth - live;
  }
}
#else
void trim_heap() {}

bool heap_keeps(std::int64_t /*bytes*/) {
  return false;
}

void trim_heap_if_grown() {}

void ResidentLimit::admit(void* /*block*/, std::int64_t /*bytes*/, std::int64_t /*live*/,
                          std::int64_t /*peak*/) {}
#endif

}  // namespace refleet::detail
