#include "cli/text_io.h"

#include <nlohmann/json.hpp>
#include <stdexcept>

#include "base/files.h"
#include "base/format.h"
#include "base/text.h"

namespace refleet::cli {

std::string read_file(const std::filesystem::path& path, std::uint64_t most_bytes) {
  std::string text = detail::plain_text(detail::read_whole_file(path, most_bytes));
  if (text.empty()) {
    throw std::invalid_argument(format("cannot use '{}': the file is empty", path.string()));
  }
  return text;
}

std::string printable(std::string_view bytes) {
  using nlohmann::json;
  // A round trip through JSON turns invalid sequences into U+FFFD.
  const auto valid = json::parse(json(bytes).dump(-1, ' ', false, json::error_handler_t::replace))
                         .get<std::string>();
  std::string text;
  for (const char character : valid) {
    const auto byte = static_cast<unsigned char>(character);
    if (text.ends_with('\xC2') && byte < 0xA0) {
      text.back() = '?';
    } else if (byte != '\r') {
      const bool is_control = (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F;
      text += is_control ? '?' : character;
    }
  }
  return text;
}

}  // namespace refleet::cli
