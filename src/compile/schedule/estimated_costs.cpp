#include "compile/schedule/estimated_costs.h"

#include "compile/cost/op_estimate.h"

namespace refleet::detail {

plan::Graph with_estimated_costs(plan::Graph graph, const Program& program) {
  for (std::size_t id = 0; id < program.ops.size(); ++id) {
    plan::Node& node = graph.nodes[id];
    node.cost = estimated_seconds(program.ops[id], program.device);
    for (plan::Overwrite& overwrite : node.overwrites) {
      if (overwrite.copy_cost > 0) {
        overwrite.copy_cost =
            estimated_copy_seconds(graph.values[overwrite.output].bytes, program.device);
      }
    }
  }
  return graph;
}

}  // namespace refleet::detail
