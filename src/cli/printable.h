#pragma once

#include <string>
#include <string_view>

namespace refleet::cli {

/// Replaces control characters and bytes that are not UTF-8, which could steer a terminal.
std::string printable(std::string_view bytes);

}  // namespace refleet::cli
