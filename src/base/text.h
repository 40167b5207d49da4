// Text encodings, so that a file loads however an editor or a shell has saved it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace refleet::detail {

/// Encodes one character. For a surrogate, which is none, the result is not valid UTF-8.
std::string to_utf8(std::uint32_t code_point);
bool is_utf8(std::string_view text);

/// Removes a file's byte order mark, converts to UTF-8 if that mark says UTF-16, and ends every
/// line with "\n". Damaged text is not an error here: it stays invalid in the result.
std::string plain_text(std::string_view bytes);

}  // namespace refleet::detail
