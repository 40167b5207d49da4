// Lets the planner keep values in fewer bits, with no loss.
#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Float32 dropout noise on the CPU is drawn straight into bits, which is also faster.
void draw_packed_masks(Program& program);

/// Packs other dropout noise, the signs that ReLU's backward needs, pooling indices, and on a
/// device boolean masks.
void pack_saved_values(Program& program, OpProfiler& profiler);

}  // namespace refleet::detail
