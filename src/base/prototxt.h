// A parser for protobuf's text format, in which strategy files are written. It checks syntax only.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail::prototxt {

/// A key with its value, or one item of a list.
struct Entry {
  enum class Kind : std::uint8_t { kWord, kString, kGroup, kList };

  std::string name{};
  int line = 0;
  Kind kind = Kind::kWord;
  /// A word or number as written, or a string's characters.
  std::string text{};
  std::vector<Entry> parts{};
};

struct Error : std::invalid_argument {
  Error(int at_line, const std::string& cause) : std::invalid_argument(cause), line(at_line) {}

  int line;
};

/// Parses text that has been through plain_text(). Throws Error.
std::vector<Entry> parse(std::string_view text);

/// These return nothing if the word is not of that type, or is out of the type's range.
std::optional<bool> to_bool(std::string_view word);
std::optional<int> to_int(std::string_view word);
std::optional<double> to_real(std::string_view word);

/// The text in double quotes and with escapes, as parse() reads it back.
std::string string_literal(std::string_view text);

/// The start of some input, quoted so that it is safe in a message.
std::string excerpt(std::string_view text);

}  // namespace refleet::detail::prototxt
