// Estimates each op's time from its shapes alone. Measured times differ from run to run, so a
// search that must always give the same answer uses these.
#pragma once

#include "ir/program.h"
#include "plan/graph.h"

namespace refleet::detail {

/// `graph` is the program's, as PlanProblem makes it. The seconds are those of a typical machine.
plan::Graph with_estimated_costs(plan::Graph graph, const Program& program);

}  // namespace refleet::detail
