#pragma once

#include <cstdint>

#include "program/program.h"

namespace refleet::detail {

/// Rewrites losses that average over a value of more than `wide_bytes` as a sum and a division. The
/// divisor then needs no row's result, so a tile's backward can follow its forward at once.
void open_reductions(Program& program, std::int64_t wide_bytes);

}  // namespace refleet::detail
