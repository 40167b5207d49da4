#pragma once

#include "ir/program.h"

namespace refleet::detail {

/// Moves each accumulation into `.grad` behind the last guard. It is the one effect that a program
/// cannot hold back to its end, and a failed guard must leave nothing applied.
void sink_grad_accumulation(Program& program);

}  // namespace refleet::detail
