// Dead code elimination.
#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {

void dce(Program& program) {
  std::vector<bool> is_needed = Uses(program).lasts;
  std::vector<Op> ops;
  for (Op& op : std::views::reverse(program.ops)) {
    if (is_pure(op) &&
        std::ranges::none_of(op.made, [&](ValueId value) { return is_needed[value]; })) {
      continue;
    }
    for (const Operand& operand : op.operands) {
      if (operand.ref.value != kNone) {
        is_needed[operand.ref.value] = true;
      }
    }
    ops.push_back(std::move(op));
  }
  std::ranges::reverse(ops);
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
