// Text as editors and shells save it.
#pragma once

#include <string>
#include <string_view>

namespace refleet::detail {

void append_utf8(std::string& text, char32_t code);

bool is_utf8(std::string_view text);

/// Without a byte order mark, with UTF-16 (known by that mark) as UTF-8, and with every line
/// ending in "\n". Bytes that are not UTF-8 stay.
std::string plain_text(std::string_view bytes);

}  // namespace refleet::detail
