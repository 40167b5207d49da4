#pragma once

#include <cstdint>

#include "ir/program.h"

namespace refleet::detail {

/// These rewrite losses that average over a value of more than `large_bytes` as a sum and a
/// division, in at least float32. The divisor then needs no row's result, so a row's backward can
/// follow its forward at once.
void open_means(Program& program, std::int64_t large_bytes);
void open_likelihoods(Program& program, std::int64_t large_bytes);

}  // namespace refleet::detail
