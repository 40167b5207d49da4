// A plan as one HTML page, with no script and nothing to fetch.
#pragma once

#include <refleet/report.h>

#include <string>

#include "fleet/plan_summary.h"

namespace refleet::detail {

/// Plans the step for several other budgets, which takes some seconds.
std::string report_page(const Report& report, const PlanSummary& summary);

}  // namespace refleet::detail
