// A plan, explained to people.
#pragma once

#include <string>

#include "passes/budget_pass.h"

namespace refleet::detail {

/// The recomputed ops by kind, the dearest first. Empty if there are none.
std::string describe_recomputation(const PlannedProgram& planned);

/// What is live at the peak, the largest first.
std::string describe_peak(const PlannedProgram& planned);

}  // namespace refleet::detail
