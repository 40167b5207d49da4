// A format() that works like std::format but compiles much faster.
#pragma once

#include <string>
#include <string_view>

#if __has_include(<format>)
#include <format>
namespace refleet::detail {
namespace formatting = std;
}
#else
// GCC 12 has no <format>. torch ships the headers of fmt, the library that it came from.
#define FMT_HEADER_ONLY 1
#include <fmt/format.h>
namespace refleet::detail {
namespace formatting = fmt;
}
#endif

namespace refleet {
namespace detail {

template <typename... Arguments>
using FormatString = formatting::format_string<Arguments...>;

/// Out of line, because std::format compiles its whole engine again in each file that calls it.
std::string format_checked(std::string_view pattern, formatting::format_args arguments);

}  // namespace detail

/// An object, not a function, so that argument-dependent lookup does not also find std::format.
inline constexpr auto format = []<typename... Arguments>(detail::FormatString<Arguments...> pattern,
                                                         Arguments&&... arguments) {
  return detail::format_checked({pattern.get().data(), pattern.get().size()},
                                detail::formatting::make_format_args(arguments...));
};

}  // namespace refleet
