// A plan as one HTML page, with no script and nothing to fetch.
#pragma once

#include <refleet/report.h>

#include <string>

#include "passes/budget_pass.h"

namespace refleet::detail {

/// Plans the step for several other budgets, which takes some seconds.
std::string report_page(const Report& report, const PlannedProgram& planned);

}  // namespace refleet::detail
