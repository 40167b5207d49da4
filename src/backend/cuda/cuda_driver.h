#pragma once

#include <string>

#include "backend/backend.h"

namespace refleet::detail {

/// A Compiler. The kernel stays loaded until the process ends.
Launcher compile_for_cuda(const std::string& source, c10::Device device);

}  // namespace refleet::detail
