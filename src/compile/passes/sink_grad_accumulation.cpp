#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"

namespace refleet::detail {

void sink_grad_accumulation(Program& program) {
  std::vector<Op> ops = std::move(program.ops);
  const auto last_guard = std::ranges::find_if(std::views::reverse(ops),
                                               [](const Op& op) { return op.guard.has_value(); });
  std::stable_partition(ops.begin(), last_guard.base(), [](const Op& op) { return op.is_call(); });
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
