#include "compile/schedule/clone_segments.h"

#include <algorithm>
#include <map>

namespace refleet::detail {
namespace {

/// By value: whether it is freed after forward, and so must be rematerialized if backward reads it.
std::vector<bool> find_evicted(const Program& program) {
  std::vector<bool> evicted(program.values.size());
  for (const Op& op : program.ops) {
    for (const Operand& operand : op.operands) {
      if (const ValueId value = operand.ref.value;
          value != kNone && evicted[value] && !op.source.in_backward) {
        evicted[value] = program.ops[program.values[value].producer].source.recompute_id ==
                         op.source.recompute_id;
      }
    }
    for (const ValueId value : op.made) {
      evicted[value] = op.source.recompute_id != kNone && !op.source.excluded_from_recompute &&
                       !op.has_side_effect;
    }
  }
  for (const TensorRef& output : program.outputs) {
    evicted[output.value] = false;
  }
  for (const Input& input : program.inputs) {
    evicted[input.final_value] = false;
  }
  return evicted;
}

}  // namespace

std::vector<OpId> clone_segments(const Program& program) {
  const std::vector<bool> evicted = find_evicted(program);
  const auto for_each_evicted_producer = [&](const Op& op, const auto& action) {
    for (const Operand& operand : op.operands) {
      if (operand.ref.value != kNone && evicted[operand.ref.value]) {
        action(program.values[operand.ref.value].producer);
      }
    }
  };

  std::vector<bool> is_cloned(program.ops.size());
  std::map<int, std::vector<OpId>> clones;
  for (auto id = static_cast<OpId>(program.ops.size()); id-- > 0;) {
    const Op& op = program.ops[id];
    if (op.source.in_backward || is_cloned[id]) {
      for_each_evicted_producer(op, [&](OpId producer) { is_cloned[producer] = true; });
    }
    if (is_cloned[id]) {
      clones[op.source.recompute_id].push_back(id);
    }
  }

  std::vector<OpId> order;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    if (program.ops[id].source.in_backward) {
      for_each_evicted_producer(program.ops[id], [&](OpId producer) {
        std::vector<OpId>& segment = clones[program.ops[producer].source.recompute_id];
        order.insert(order.end(), segment.rbegin(), segment.rend());
        segment.clear();
      });
    }
    order.push_back(id);
  }
  return order;
}

}  // namespace refleet::detail
