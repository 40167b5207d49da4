// Runs chains of row-independent ops tile by tile, so that their wide values never exist whole.
#pragma once

#include <cstdint>

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Each tile of an op becomes an op, which the planner can move and repeat like any other. Sums
/// over rows change their order. Returns false, with the program spoilt, if nothing can be tiled,
/// or if it would grow too much.
bool tile(Program& program, OpProfiler& profiler, std::int64_t large_bytes);

}  // namespace refleet::detail
