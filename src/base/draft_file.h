// Replaces a file atomically: writes a temporary file (the draft), syncs it, and renames it.
#pragma once

#include <cstdio>
#include <filesystem>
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

}  // namespace refleet::detail
