#include "base/format.h"

namespace refleet::detail {

std::string format_checked(std::string_view pattern, formatting::format_args arguments) {
  return formatting::vformat(pattern, arguments);
}

}  // namespace refleet::detail
