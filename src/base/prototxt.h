// The syntax of protobuf's text format. It knows no keys.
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

/// Takes what plain_text() returns. Throws Error.
std::vector<Entry> parse(std::string_view text);

/// Each is empty if the word is no such value, or is out of the type's range.
std::optional<bool> to_bool(std::string_view word);
std::optional<int> to_int(std::string_view word);
std::optional<double> to_real(std::string_view word);

/// In double quotes, with escapes.
std::string string_literal(std::string_view text);

/// The start of some input, quoted so that it is safe in a message.
std::string excerpt(std::string_view text);

}  // namespace refleet::detail::prototxt
