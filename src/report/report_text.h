// Prints a PlanSummary as text, for Report::details and for error messages.
#pragma once

#include <string>

#include "report/plan_summary.h"

namespace refleet::detail {

/// The recomputed ops by kind, slowest first, and what is tiled. Empty if there is neither.
std::string describe_recomputation(const PlanSummary& summary);

/// What is live at the peak, the largest first.
std::string describe_peak(const PlanSummary& summary);

}  // namespace refleet::detail
