// Reads whole files, and replaces files atomically: writes a temporary file (the draft), syncs it,
// and renames it.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>
#include <string_view>

namespace refleet::detail {

/// Failures throw std::system_error. A symlink is followed, and the old permissions are kept.
class DraftFile {
 public:
  explicit DraftFile(const std::filesystem::path& path);
  DraftFile(const DraftFile&) = delete;
  DraftFile& operator=(const DraftFile&) = delete;
  /// Removes the draft, unless it was committed.
  ~DraftFile();

  /// Removes the drafts that killed processes have left in the folder.
  static void remove_abandoned(const std::filesystem::path& folder);

  void write(std::string_view bytes);
  void commit();

 private:
  void check_errno(bool succeeded) const;

  std::filesystem::path target_;
  /// Empty if the target is a pipe or a device. Those are written directly, not replaced.
  std::filesystem::path draft_;
  std::FILE* file_ = nullptr;
};

/// Throws std::invalid_argument if the file is missing, unreadable or too large.
std::string read_whole_file(const std::filesystem::path& path, std::uint64_t most_bytes);

/// Atomic: readers see the old bytes or the new, even while several processes write. A symlink is
/// followed, and permissions are kept. Throws std::system_error.
void replace_whole_file(const std::filesystem::path& path, std::string_view bytes);

/// A folder of refleet's cache, which need not exist. Empty if the environment names no place.
std::filesystem::path cache_folder(std::string_view name);

}  // namespace refleet::detail
