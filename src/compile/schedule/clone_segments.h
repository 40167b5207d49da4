#pragma once

#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// The ops in their own order, with each marked segment again just before backward first reads it.
/// A use reads its value's latest computation, so that is all the rewiring that backward needs.
///
/// Only ops that backward needs are repeated. Values that forward reads outside the segment, that
/// the step hands out, or that come from excluded or run-once ops are kept.
std::vector<OpId> clone_segments(const Program& program);

}  // namespace refleet::detail
