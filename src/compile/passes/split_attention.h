#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// The CPU's fused attention takes 512 keys at a time, so under a causal mask it computes much that
/// it then discards. Short sequences are cut into blocks that skip that work. Rounding may differ.
void split_causal_attention(Program& program, OpProfiler& profiler);

}  // namespace refleet::detail
