#include "compile/plan_files.h"

#include <ATen/Version.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "base/checksum.h"
#include "base/files.h"
#include "base/format.h"
#include "base/hasher.h"
#include "base/progress.h"

namespace refleet::detail {
namespace {

namespace fs = std::filesystem;

/// A file is this line and then 64-bit words: its name, the history, and a checksum of all before.
constexpr std::string_view kPlanFileHeader = "refleet plans 1\n";
constexpr std::string_view kPlanFileSuffix = ".refleet-plans";
constexpr std::uint64_t kMostPlanFileBytes = 16 << 20;
constexpr std::uint64_t kMostPlanFolderBytes = 64 << 20;
/// What even the smallest file takes on a disk.
constexpr std::uint64_t kDiskBlockBytes = 4 << 10;

class WordWriter {
 public:
  template <typename... Numbers>
  void write(Numbers... numbers) {
    (write_one(numbers), ...);
  }

  template <typename Number>
  void write_list(const std::vector<Number>& numbers) {
    write(numbers.size());
    for (const Number number : numbers) {
      write(number);
    }
  }

  std::string finish() {
    write(checksum(bytes_));
    return std::move(bytes_);
  }

 private:
  void write_one(double number) { write_one(std::bit_cast<std::uint64_t>(number)); }
  void write_one(std::integral auto number) {
    const auto word = static_cast<std::uint64_t>(number);
    bytes_.append(reinterpret_cast<const char*>(&word), sizeof word);
  }

  std::string bytes_{kPlanFileHeader};
};

/// Throws std::invalid_argument for whatever a writer cannot have written.
class WordReader {
 public:
  explicit WordReader(std::string_view bytes) : bytes_(bytes) {}

  static void require(bool holds) {
    if (!holds) {
      throw std::invalid_argument("the file is damaged");
    }
  }

  std::uint64_t word() {
    std::uint64_t found = 0;
    require(bytes_.size() >= sizeof found);
    std::memcpy(&found, bytes_.data(), sizeof found);
    bytes_.remove_prefix(sizeof found);
    return found;
  }

  std::int64_t up_to(std::int64_t most) {
    const std::uint64_t found = word();
    require(std::cmp_less_equal(found, most));
    return static_cast<std::int64_t>(found);
  }

  /// Of items that follow.
  std::size_t count() { return up_to(std::ssize(bytes_) / 8); }

  /// Bounded, so that no sum or product of such numbers overflows.
  double real(double least) {
    constexpr double kMost = 1e20;
    const auto found = std::bit_cast<double>(word());
    require(found >= least && found <= kMost);
    return found;
  }

  [[nodiscard]] bool is_at_end() const { return bytes_.empty(); }

 private:
  std::string_view bytes_;
};

PlanHistory read_history(WordReader& reader) {
  constexpr double kPositive = 1e-20;
  constexpr std::int64_t kMostSize = std::int64_t{1} << 48;
  PlanHistory history{.ample_pressure = reader.real(0)};
  for (std::size_t left = reader.count(); left > 0; --left) {
    PlanChoices& choices = history.choices.emplace_back(
        PlanChoices{.sizes = reader.word(),
                    .pressure = reader.real(kPositive),
                    .searched_pressure = reader.real(kPositive),
                    .is_searched = reader.up_to(1) == 1,
                    .variant = static_cast<int>(reader.up_to(Variants::kLast))});
    choices.steps.resize(reader.count());
    std::ranges::generate(choices.steps, [&] { return reader.word(); });
  }
  for (std::size_t kinds = reader.count(); kinds > 0; --kinds) {
    std::vector<Measurement>& known = history.measurements.by_kind[reader.word()];
    for (std::size_t left = reader.count(); left > 0; --left) {
      Measurement& measured =
          known.emplace_back(Measurement{.call = reader.word(),
                                         .work = reader.real(kPositive),
                                         .seconds = reader.real(0),
                                         .temporary_bytes = reader.up_to(kMostSize),
                                         .is_foreign = true});
      measured.sizes.resize(reader.count());
      std::ranges::generate(measured.sizes, [&] { return reader.up_to(kMostSize); });
    }
  }
  WordReader::require(reader.is_at_end());
  return history;
}

/// Nothing if the cache is turned off, or has no place.
std::optional<fs::path> plan_folder() {
  const char* chosen = std::getenv("REFLEET_PLAN_CACHE");
  const fs::path folder = chosen != nullptr && *chosen != '\0' ? chosen : cache_folder("plans");
  return folder.empty() || folder == "off" || folder == "0" ? std::nullopt : std::optional(folder);
}

/// Tells builds apart, where a version number would not.
void add_library_of(Hasher& hasher, const void* address) {
  if (Dl_info library{}; dladdr(address, &library) != 0 && library.dli_fname != nullptr) {
    std::error_code ignored;
    hasher.add(fs::file_size(library.dli_fname, ignored),
               fs::last_write_time(library.dli_fname, ignored).time_since_epoch().count());
  }
}

std::uint64_t hash_of_host() {
  Hasher hasher;
  add_library_of(hasher, kPlanFileSuffix.data());
  add_library_of(hasher, reinterpret_cast<const void*>(&at::get_cpu_capability));
  hasher.add(at::get_cpu_capability());
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line) && !line.empty();) {
    if (line.starts_with("model name") || line.starts_with("CPU part")) {
      hasher.add(line);
    }
  }
  return hasher.value();
}

std::uint64_t plan_file_name(std::uint64_t key, c10::Device device) {
  static const std::uint64_t host = hash_of_host();
  // torch gives C++ no name for a device, but kinds of GPU differ in their total memory.
  const std::size_t memory =
      device.is_cpu()
          ? 0
          : c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).second;
  return Hasher().add(kPlanFileHeader, key, host, memory).value();
}

fs::path plan_file_path(const fs::path& folder, std::uint64_t name) {
  return folder / format("{:016x}{}", name, kPlanFileSuffix);
}

/// Other processes may be removing the same files.
void remove_oldest_plan_files(const fs::path& folder) {
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, fs::path>> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() == kPlanFileSuffix && entry.is_regular_file(ignored)) {
      files.emplace_back(entry.last_write_time(ignored), entry.path());
    }
  }
  std::ranges::sort(files, std::greater());
  std::uint64_t total = 0;
  for (const auto& [time, path] : files) {
    std::error_code missing;
    const std::uint64_t bytes = fs::file_size(path, missing);
    total += missing ? 0 : std::max(bytes, kDiskBlockBytes);
    if (total > kMostPlanFolderBytes) {
      fs::remove(path, ignored);
    }
  }
}

}  // namespace

std::string encode_plan_history(const PlanHistory& history, std::uint64_t name) {
  WordWriter writer;
  writer.write(name, history.ample_pressure, history.choices.size());
  for (const PlanChoices& choices : history.choices) {
    writer.write(choices.sizes, choices.pressure, choices.searched_pressure, choices.is_searched,
                 choices.variant);
    writer.write_list(choices.steps);
  }
  writer.write(history.measurements.by_kind.size());
  for (const auto& [kind, known] : history.measurements.by_kind) {
    writer.write(kind, known.size());
    for (const Measurement& measured : known) {
      writer.write(measured.call, measured.work, measured.seconds, measured.temporary_bytes);
      writer.write_list(measured.sizes);
    }
  }
  return writer.finish();
}

std::optional<PlanHistory> decode_plan_history(std::string_view bytes, std::uint64_t name) {
  try {
    WordReader::require(bytes.starts_with(kPlanFileHeader) &&
                        bytes.size() >= kPlanFileHeader.size() + sizeof name);
    const std::string_view summed = bytes.substr(0, bytes.size() - sizeof name);
    WordReader::require(WordReader(bytes.substr(summed.size())).word() == checksum(summed));
    WordReader reader(summed.substr(kPlanFileHeader.size()));
    WordReader::require(reader.word() == name);
    return read_history(reader);
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

std::optional<PlanHistory> load_plan_history(std::uint64_t key, c10::Device device) {
  const std::optional<fs::path> folder = plan_folder();
  if (!folder) {
    return std::nullopt;
  }
  try {
    const std::uint64_t name = plan_file_name(key, device);
    const fs::path path = plan_file_path(*folder, name);
    // Reading a pipe could wait for ever.
    if (!fs::is_regular_file(path)) {
      return std::nullopt;
    }
    std::error_code ignored;
    fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
    return decode_plan_history(read_whole_file(path, kMostPlanFileBytes), name);
  } catch (const std::exception& error) {
    write_log(LogLevel::kDebug, format("cannot read the plan cache: {}", error.what()));
    return std::nullopt;
  }
}

void store_plan_history(const PlanHistory& history, std::uint64_t key, c10::Device device) {
  const std::optional<fs::path> folder = plan_folder();
  if (!folder) {
    return;
  }
  try {
    const std::uint64_t name = plan_file_name(key, device);
    const fs::path path = plan_file_path(*folder, name);
    const std::string bytes = encode_plan_history(history, name);
    // A link or a pipe in the file's place would be written through.
    const fs::file_status old = fs::symlink_status(path);
    if (bytes.size() > kMostPlanFileBytes || (fs::exists(old) && !fs::is_regular_file(old))) {
      return;
    }
    fs::create_directories(*folder);
    DraftFile::remove_abandoned(*folder);
    replace_whole_file(path, bytes);
    remove_oldest_plan_files(*folder);
  } catch (const std::exception& error) {
    write_log(LogLevel::kDebug, format("cannot write the plan cache: {}", error.what()));
  }
}

}  // namespace refleet::detail
