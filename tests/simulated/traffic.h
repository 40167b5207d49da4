// Corrects the count of memory traffic for kernels that do not read all of an operand.
#pragma once

#include <cstdint>

#include "simulated/call.h"

namespace refleet::simulated {

/// The bytes left unread of an operand from which the kernel picks elements, or takes the shape.
std::int64_t unread_bytes(const Call& call, const torch::jit::Stack& results);

}  // namespace refleet::simulated
