#pragma once

#include "program/prober.h"
#include "program/program.h"

namespace refleet::detail {

/// Joins chains of float32 arithmetic on the CPU into single passes over memory. A step that reads
/// only one large tensor is repeated in each chain that needs it, so its result is never stored.
void fuse_elementwise(Program& program, Prober& prober, bool exact);

/// Attention's softmax on the CPU loses the passes that look for rows with every key masked.
void fuse_safe_softmax(Program& program);

}  // namespace refleet::detail
