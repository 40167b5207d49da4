#include "passes/defer_gradients.h"

#include <algorithm>
#include <ranges>

#include "program/verifier.h"

namespace refleet::detail {

void defer_gradients(Program& program) {
  const auto last_guard = std::ranges::find_if(std::views::reverse(program.ops),
                                               [](const Op& op) { return op.guard.has_value(); });
  std::stable_partition(program.ops.begin(), last_guard.base(),
                        [](const Op& op) { return op.handle.has_value(); });
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    for (const ValueId value : program.ops[id].made) {
      program.values[value].producer = id;
    }
  }
  verify(program);
}

}  // namespace refleet::detail
