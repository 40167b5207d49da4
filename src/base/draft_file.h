// A file that takes another's place only once it is whole and on the disk.
#pragma once

#include <cstdio>
#include <filesystem>
#include <string_view>

namespace refleet::detail {

/// Everything throws std::system_error. Links are followed, and permissions kept.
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
  void require(bool succeeded) const;

  std::filesystem::path target_;
  /// Empty for a pipe or a device, which a rename would replace with a plain file.
  std::filesystem::path draft_;
  std::FILE* file_ = nullptr;
};

}  // namespace refleet::detail
