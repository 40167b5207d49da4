// The schedule that checkpoints ask for, with no search.
#pragma once

#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// The ops in their own order, with each marked segment again just before backward first reads it.
/// An op reads the latest computation of each value, so backward needs no other change.
///
/// Only ops that backward needs are repeated. A value is not evicted if forward reads it outside
/// the segment, if the step hands it out, or if its op is excluded or has a side effect.
std::vector<OpId> clone_segments(const Program& program);

}  // namespace refleet::detail
