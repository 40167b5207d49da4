#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail {

/// The known name that the fewest edits lead to, for a suggestion. Empty if there are none.
std::string nearest_name(std::string_view name, const std::vector<std::string>& known);

}  // namespace refleet::detail
