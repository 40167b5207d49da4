#include "base/text.h"

#include <arpa/inet.h>
#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace refleet::detail {
namespace {

struct Conversion {
  std::string bytes;
  bool is_valid = true;
};

/// Converts with iconv. Two bytes that are invalid in `from` become the byte 0xFF, which UTF-8
/// never has, so that a parser can name the damaged line or skip it with a comment.
Conversion convert(std::string_view input, const char* from, const char* to) {
  // None of this file's conversions more than doubles the size.
  Conversion result{.bytes = std::string(2 * input.size(), '\0')};
  iconv_t converter = iconv_open(to, from);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw std::system_error(errno, std::generic_category(), "iconv lacks a Unicode encoding");
  }
  char* in = const_cast<char*>(input.data());  // NOLINT(*-const-cast): iconv only reads it
  char* out = result.bytes.data();
  std::size_t in_left = input.size();
  std::size_t out_left = result.bytes.size();
  while (in_left > 0 && iconv(converter, &in, &in_left, &out, &out_left) == SIZE_MAX) {
    const std::size_t skipped = std::min<std::size_t>(in_left, 2);
    in += skipped;
    in_left -= skipped;
    *out++ = '\xFF';
    --out_left;
    result.is_valid = false;
  }
  iconv_close(converter);
  result.bytes.resize(out - result.bytes.data());
  return result;
}

}  // namespace

std::string to_utf8(std::uint32_t code_point) {
  const std::uint32_t big_endian = htonl(code_point);
  return convert({reinterpret_cast<const char*>(&big_endian), 4}, "UTF-32BE", "UTF-8").bytes;
}

bool is_utf8(std::string_view text) {
  return convert(text, "UTF-8", "UTF-16LE").is_valid;
}

std::string plain_text(std::string_view bytes) {
  std::string decoded;
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    decoded = convert(bytes, bytes.starts_with('\xFE') ? "UTF-16BE" : "UTF-16LE", "UTF-8").bytes;
    bytes = decoded;
  }
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  while (bytes.starts_with(kByteOrderMark)) {
    bytes.remove_prefix(kByteOrderMark.size());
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
