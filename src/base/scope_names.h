// The stack of open NameScopes, which name modules for C++ users.
#pragma once

#include <string>
#include <vector>

namespace refleet::detail {

/// The full dotted names of this thread's open scopes, the innermost last.
inline std::vector<std::string>& scope_names() {
  thread_local std::vector<std::string> names;
  return names;
}

}  // namespace refleet::detail
