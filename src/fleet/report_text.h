// A plan, explained to people.
#pragma once

#include <string>

#include "passes/budget_pass.h"
#include "program/program.h"

namespace refleet::detail {

/// The recomputed ops by kind, the dearest first. Empty if there are none.
std::string describe_recomputation(const Program& program, const PlannedProgram& planned);

/// What is live at the peak, the largest first.
std::string describe_peak(const Program& program, const PlannedProgram& planned);

}  // namespace refleet::detail
