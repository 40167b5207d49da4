// Applies a strategy's `recompute_configs` to a captured program. A segment is a run of forward ops
// that backward computes again: those of one recompute() call, or those up to a named checkpoint.
#pragma once

#include <refleet/strategy.h>

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

/// Marks the ops up to each checkpoint, unmarks the segments that are not to be recomputed, and
/// excludes the ops that patterns match. Throws std::invalid_argument for a setting that names
/// nothing. Run it on the ops in their captured order.
void mark_segments(Program& program, const RecomputeConfigs& configs);

/// Applies `no_recompute_segments` to `count` segments. Returns whether each is recomputed, and an
/// error message if a position is out of range, which Python's eager checkpoints raise only later.
/// In that message, `subject` comes before the count, as in "the step has".
std::pair<std::vector<bool>, std::string> choose_segments(
    std::size_t count, const std::vector<int>& no_recompute_segments, std::string_view subject);

/// Throws std::invalid_argument, suggesting the nearest, for a name that is not among `known`.
void require_known(const std::vector<std::string>& names, const std::vector<std::string>& known,
                   const std::string& role);

}  // namespace refleet::detail
