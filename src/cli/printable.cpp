#include "cli/printable.h"

#include <nlohmann/json.hpp>

namespace refleet::cli {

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
