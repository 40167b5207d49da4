// Common subexpression elimination.
#include <algorithm>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/format.h"
#include "compile/passes/passes.h"
#include "ir/comparison.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// Merging such ops would give a kernel the same memory twice, and some then take another path.
bool share_a_reader(const Op& left, const Op& right, const Uses& uses) {
  return !std::ranges::equal(left.made, right.made, [&](ValueId one, ValueId other) {
    return std::ranges::find_first_of(uses.readers[one], uses.readers[other]) ==
           uses.readers[one].end();
  });
}

}  // namespace

void cse(Program& program) {
  Uses uses(program);
  std::vector<ValueId> replacements(program.values.size(), kNone);
  std::unordered_map<std::string, std::vector<const Op*>> earlier;
  for (Op& op : program.ops) {
    if (!makes_shareable_values(op, uses)) {
      continue;
    }
    std::string key = format("{} {} {} {}", op.name(), op.source.in_backward,
                             op.source.recompute_id, op.source.excluded_from_recompute);
    for (Operand& operand : op.operands) {
      ValueId& value = operand.ref.value;
      value = value != kNone && replacements[value] != kNone ? replacements[value] : value;
      key += format(" {}+{}", value, operand.ref.meta.offset);
    }
    std::vector<const Op*>& alike = earlier[key];
    const auto same = std::ranges::find_if(alike, [&](const Op* other) {
      return same_call(*other, op) && !share_a_reader(*other, op, uses);
    });
    if (same == alike.end()) {
      alike.push_back(&op);
      continue;
    }
    for (std::size_t index = 0; index < op.made.size(); ++index) {
      const ValueId survivor = replacements[op.made[index]] = (*same)->made[index];
      std::ranges::copy(uses.readers[op.made[index]], std::back_inserter(uses.readers[survivor]));
    }
  }
  replace_values(program, replacements);
  dce(program);
}

}  // namespace refleet::detail
