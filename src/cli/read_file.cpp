#include "cli/read_file.h"

#include <stdexcept>

#include "base/format.h"
#include "base/text.h"
#include "base/whole_file.h"

namespace refleet::cli {

std::string read_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  std::string text = detail::plain_text(detail::read_whole_file(path, most_bytes));
  if (text.empty()) {
    throw std::invalid_argument(format("cannot use '{}': the file is empty", path.string()));
  }
  return text;
}

}  // namespace refleet::cli
