// Finds the name for a "Did you mean ...?" message.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail {

/// The first of `known` with the smallest edit distance to `name`. Empty if `known` is.
std::string nearest_name(std::string_view name, const std::vector<std::string>& known);

}  // namespace refleet::detail
