#include "compile/passes/sink_grad_accumulation.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

namespace refleet::detail {

void sink_grad_accumulation(Program& program) {
  std::vector<Op> ops = std::move(program.ops);
  const auto last_guard = std::ranges::find_if(std::views::reverse(ops),
                                               [](const Op& op) { return op.guard.has_value(); });
  std::stable_partition(ops.begin(), last_guard.base(),
                        [](const Op& op) { return op.handle.has_value(); });
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
