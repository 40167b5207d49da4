// Applies a strategy's recompute settings to the marks on a captured program.
#pragma once

#include <refleet/strategy.h>

#include <string>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// Marks the ops up to each checkpoint, unmarks the segments that are not to be recomputed, and
/// excludes the ops that patterns match. Throws std::invalid_argument for a setting that names
/// nothing. Run it on the ops in their captured order.
void mark_segments(Program& program, const RecomputeConfigs& configs);

/// Throws std::invalid_argument, suggesting the nearest, for a name that is not among `known`.
void require_known(const std::vector<std::string>& names, const std::vector<std::string>& known,
                   const std::string& role);

}  // namespace refleet::detail
