#include "base/prototxt.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "base/format.h"
#include "base/text.h"

namespace refleet::detail::prototxt {
namespace {

constexpr int kMaxNesting = 16;
constexpr std::string_view kWordEnds = " \t\n\v\f#:,;={}<>[]\"'";
/// A backslash and a letter of kEscapes stand for the same position of kEscaped.
constexpr std::string_view kEscapes = "abfnrtv\\\"'?";
constexpr std::string_view kEscaped = "\a\b\f\n\r\t\v\\\"'?";

bool is_digit(char letter) {
  return letter >= '0' && letter <= '9';
}

bool is_name(std::string_view word) {
  return !word.empty() && !is_digit(word[0]) && std::ranges::all_of(word, [](char letter) {
    return letter == '_' || is_digit(letter) || (letter >= 'a' && letter <= 'z') ||
           (letter >= 'A' && letter <= 'Z');
  });
}

/// Removes the sign, and returns whether it was a minus.
bool take_sign(std::string_view& word) {
  const bool is_negative = word.starts_with('-');
  word.remove_prefix(is_negative || word.starts_with('+') ? 1 : 0);
  return is_negative;
}

/// Empty unless the whole word is a number that fits the type.
template <class Number, class... Base>
std::optional<Number> parse_number(std::string_view word, Base... base) {
  Number number{};
  const char* last = std::to_address(word.end());
  const auto [end, error] = std::from_chars(std::to_address(word.begin()), last, number, base...);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

std::string quote_string(std::string_view text, bool keeps_unicode) {
  std::string literal = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (letter == '"' || letter == '\\') {
      literal += {'\\', letter};
    } else if (byte < ' ' || byte == 0x7F || (byte > 0x7F && !keeps_unicode)) {
      literal += format("\\{:03o}", byte);
    } else {
      literal += letter;
    }
  }
  return literal + '"';
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  std::vector<Entry> file() {
    std::vector<Entry> entries;
    for (skip_space(); !rest_.empty(); skip_space()) {
      entries.push_back(entry(0));
    }
    return entries;
  }

 private:
  void skip_space() {
    while (!rest_.empty()) {
      if (rest_[0] == '#') {
        rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      } else if (rest_[0] == ' ' || (rest_[0] >= '\t' && rest_[0] <= '\r')) {
        line_ += rest_[0] == '\n' ? 1 : 0;
        rest_.remove_prefix(1);
      } else {
        return;
      }
    }
  }

  bool is_at(std::string_view symbols) {
    skip_space();
    return !rest_.empty() && symbols.find(rest_[0]) != std::string_view::npos;
  }

  bool accept(std::string_view symbols) {
    const bool is_there = is_at(symbols);
    rest_.remove_prefix(is_there ? 1 : 0);
    return is_there;
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  [[nodiscard]] std::string_view next_word() const {
    return rest_.substr(0, rest_.find_first_of(kWordEnds));
  }

  [[nodiscard]] Error expected(std::string_view wanted) const {
    if (rest_.empty()) {
      return {line_, format("expected {}, but the file ends", wanted)};
    }
    const std::string_view found = next_word().empty() ? rest_.substr(0, 1) : next_word();
    std::string_view hint;
    if (is_digit(found[0])) {
      hint = ". Write numbers as in 1000.5, and lists as in [1, 2]";
    } else if (std::ranges::any_of(found, [](unsigned char byte) { return byte > 0x7F; })) {
      hint = ". Outside strings and comments, write only ASCII: plain spaces and quotes";
    } else if (found.starts_with('/')) {
      hint = ". Comments start with #";
    }
    return {line_, format("expected {}, but found {}{}", wanted, excerpt(found), hint)};
  }

  Entry entry(int depth) {
    if (!is_name(next_word())) {
      throw expected("a key");
    }
    Entry result{.name = std::string(take(next_word().size())), .line = line_};
    if (!accept(":") && !is_at("{<[")) {
      const Error error = expected(format("':' or '{{' after {}", excerpt(result.name)));
      throw Error(result.line, error.what());
    }
    if (accept("[")) {
      read_list(result, depth);
    } else {
      read_value(result, depth);
    }
    accept(",;");
    return result;
  }

  void read_list(Entry& list, int depth) {
    list.kind = Entry::Kind::kList;
    while (!accept("]")) {
      read_value(list.parts.emplace_back(Entry{.line = line_}), depth);
      if (!accept(",") && !is_at("]")) {
        throw expected(format("',' or ']' in the list from line {}", list.line));
      }
    }
  }

  void read_value(Entry& value, int depth) {
    if (is_at("{<")) {
      read_group(value, depth + 1);
    } else if (is_at("\"'")) {
      value.kind = Entry::Kind::kString;
      // Adjacent string literals join, as in C.
      while (is_at("\"'")) {
        read_string(value.text);
      }
      if (!is_utf8(value.text)) {
        throw Error(value.line, excerpt(value.text) + " is not UTF-8. Save the file as UTF-8");
      }
    } else if (next_word().empty()) {
      throw expected("a value");
    } else {
      value.text = take(next_word().size());
      if (rest_.starts_with(':')) {
        throw Error(value.line, "a value is missing before the key " + excerpt(value.text));
      }
    }
  }

  void read_group(Entry& group, int depth) {
    if (depth > kMaxNesting) {
      throw Error(line_, format("groups are nested deeper than the limit of {}", kMaxNesting));
    }
    group.kind = Entry::Kind::kGroup;
    const std::string_view closer = take(1) == "{" ? "}" : ">";
    while (!accept(closer)) {
      if (rest_.empty() || is_at("}>")) {
        throw expected(format("'{}' to close the group from line {}", closer, group.line));
      }
      group.parts.push_back(entry(depth));
    }
  }

  void read_string(std::string& text) {
    const std::string_view quote = take(1);
    for (std::string_view letter = take(1); letter != quote; letter = take(1)) {
      if (letter.empty() || letter == "\n") {
        throw Error(line_, format("a string lacks its closing {} on this line", quote));
      }
      if (letter == "\\") {
        read_escape(text);
      } else {
        text += letter;
      }
    }
  }

  void read_escape(std::string& text) {
    const std::string_view start = rest_;
    const auto number = [&](int base, std::size_t fewest, std::size_t most, std::uint32_t largest) {
      const std::string_view digits = base == 8 ? "01234567" : "0123456789abcdefABCDEF";
      const std::string_view found =
          take(std::min(rest_.substr(0, most).find_first_not_of(digits), most));
      const auto code = parse_number<std::uint32_t>(found, base);
      if (found.size() < fewest || !code || *code > largest) {
        throw Error(line_, format("the backslash before {} starts no valid escape. Write \\\\ "
                                  "for a backslash",
                                  excerpt(start.substr(0, 1))));
      }
      return *code;
    };
    if (rest_.starts_with('u') || rest_.starts_with('U')) {
      const std::size_t length = take(1) == "u" ? 4 : 8;
      text += to_utf8(number(16, length, length, 0x10FFFF));
    } else if (rest_.starts_with('x')) {
      take(1);
      text += static_cast<char>(number(16, 1, 2, 0xFF));
    } else if (!rest_.empty() && kEscapes.find(rest_[0]) != std::string_view::npos) {
      text += kEscaped[kEscapes.find(take(1))];
    } else {
      text += static_cast<char>(number(8, 1, 3, 0xFF));
    }
  }

  std::string_view rest_;
  int line_ = 1;
};

}  // namespace

std::vector<Entry> parse(std::string_view text) {
  if (const std::size_t zero = text.find('\0'); zero != std::string_view::npos) {
    throw Error(1 + static_cast<int>(std::ranges::count(text.substr(0, zero), '\n')),
                "there is a zero byte, so this is binary data, UTF-32, or UTF-16 without a byte "
                "order mark. Save the file as UTF-8 text");
  }
  return Parser(text).file();
}

std::optional<bool> to_bool(std::string_view word) {
  if (word == "true" || word == "True" || word == "t" || word == "1") {
    return true;
  }
  const bool is_false = word == "false" || word == "False" || word == "f" || word == "0";
  return is_false ? std::optional(false) : std::nullopt;
}

std::optional<int> to_int(std::string_view word) {
  const std::int64_t sign = take_sign(word) ? -1 : 1;
  int base = word.starts_with('0') ? 8 : 10;
  if (word.starts_with("0x") || word.starts_with("0X")) {
    word.remove_prefix(2);
    base = 16;
  }
  const auto size = parse_number<std::uint32_t>(word, base);
  if (!size || !std::in_range<int>(sign * *size)) {
    return std::nullopt;
  }
  return static_cast<int>(sign * *size);
}

std::optional<double> to_real(std::string_view word) {
  const double sign = take_sign(word) ? -1 : 1;
  // A leading zero makes a whole number octal, so here it could mean either.
  if (word.starts_with('-') || (word.size() > 1 && word[0] == '0' && is_digit(word[1]))) {
    return std::nullopt;
  }
  auto size = parse_number<double>(word);
  if (!size && (word.ends_with('f') || word.ends_with('F'))) {
    size = parse_number<double>(word.substr(0, word.size() - 1));
  }
  return size ? std::optional(sign * *size) : std::nullopt;
}

std::string string_literal(std::string_view text) {
  return quote_string(text, is_utf8(text));
}

std::string excerpt(std::string_view text) {
  constexpr std::size_t kLongest = 60;
  return quote_string(text.substr(0, kLongest), false) + (text.size() > kLongest ? "..." : "");
}

}  // namespace refleet::detail::prototxt
