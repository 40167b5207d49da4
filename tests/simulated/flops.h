// Counts arithmetic, for the simulated clock.
#pragma once

#include <cstdint>

#include "simulated/call.h"

namespace refleet::simulated {

/// The FLOPs of a matrix product or a convolution. Other ops are bound by memory, and count none.
std::int64_t flops_of(const Call& call, const torch::jit::Stack& results);

}  // namespace refleet::simulated
