// Runs chains of row-independent ops tile by tile, so that their wide values never exist whole.
#pragma once

#include <cstdint>

#include "program/prober.h"
#include "program/program.h"

namespace refleet::detail {

/// Each tile of an op becomes an op, which the planner can move and repeat like any other. Sums
/// over rows change their order. Returns false, with the program spoilt, if nothing can be tiled,
/// or if it would grow too much.
bool tile(Program& program, Prober& prober, std::int64_t wide_bytes);

}  // namespace refleet::detail
