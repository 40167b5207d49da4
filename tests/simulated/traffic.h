#pragma once

#include <cstdint>

#include "simulated/call.h"

namespace refleet::simulated {

/// Of an operand from which the kernel only picks elements, or takes only the shape.
std::int64_t unread_bytes(const Call& call, const torch::jit::Stack& results);

}  // namespace refleet::simulated
