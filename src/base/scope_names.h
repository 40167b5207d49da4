#pragma once

#include <string>
#include <vector>

namespace refleet::detail {

/// The whole names of this thread's NameScopes, the innermost last.
inline std::vector<std::string>& scope_names() {
  thread_local std::vector<std::string> names;
  return names;
}

}  // namespace refleet::detail
