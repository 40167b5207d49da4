#include "base/text.h"

#include <array>
#include <bit>

namespace refleet::detail {
namespace {

/// The first code that takes 1, 2, 3 and 4 bytes.
constexpr std::array<char32_t, 4> kFirstCodes{0, 0x80, 0x800, 0x10000};

std::string from_utf16(std::string_view bytes, bool is_big_endian) {
  const auto unit = [&](std::size_t at) -> char32_t {
    if (at + 1 >= bytes.size()) {
      return U'\uFFFD';
    }
    const auto first = static_cast<unsigned char>(bytes[at]);
    const auto second = static_cast<unsigned char>(bytes[at + 1]);
    return is_big_endian ? (first << 8U) | second : (second << 8U) | first;
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if ((code & 0xFC00U) == 0xD800 && (unit(at + 2) & 0xFC00U) == 0xDC00) {
      at += 2;
      code = kFirstCodes[3] + ((code & 0x3FFU) << 10U) + (unit(at) & 0x3FFU);
    }
    append_utf8(text, code);
  }
  return text;
}

}  // namespace

void append_utf8(std::string& text, char32_t code) {
  constexpr std::array<char32_t, 4> kLeads{0, 0xC0, 0xE0, 0xF0};
  unsigned more = 3;
  while (code < kFirstCodes[more]) {
    --more;
  }
  text += static_cast<char>(kLeads[more] | (code >> (6 * more)));
  while (more-- > 0) {
    text += static_cast<char>(0x80U | ((code >> (6 * more)) & 0x3FU));
  }
}

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const auto lead = static_cast<unsigned char>(text[0]);
    const std::size_t ones = std::countl_one(lead);
    const std::size_t length = ones == 0 ? 1 : ones;
    if (ones == 1 || length > kFirstCodes.size() || length > text.size()) {
      return false;
    }
    char32_t code = lead & (0x7FU >> ones);
    for (const unsigned char byte : text.substr(1, length - 1)) {
      if (std::countl_one(byte) != 1) {
        return false;
      }
      code = (code << 6U) | (byte & 0x3FU);
    }
    if (code < kFirstCodes[length - 1] || code > 0x10FFFF || (code >= 0xD800 && code < 0xE000)) {
      return false;
    }
    text.remove_prefix(length);
  }
  return true;
}

std::string plain_text(std::string_view bytes) {
  std::string decoded;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    decoded = from_utf16(bytes, bytes.starts_with('\xFE'));
    bytes = decoded;
  }
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  while (bytes.starts_with(kMark)) {
    bytes.remove_prefix(kMark.size());
  }
  std::string text;
  char before = 0;
  for (const char byte : bytes) {
    if (byte != '\n' || before != '\r') {
      text += byte == '\r' ? '\n' : byte;
    }
    before = byte;
  }
  return text;
}

}  // namespace refleet::detail
