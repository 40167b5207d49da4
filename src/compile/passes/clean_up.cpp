#include "compile/passes/clean_up.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/format.h"
#include "interop/dispatch/op_info.h"
#include "ir/comparison.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kLargestFoldedBytes = 4 << 10;
/// All of them are held at once.
constexpr std::int64_t kLargestBytesBehindGuard = 4 << 20;
constexpr std::int64_t kMostFoldedBytes = 64 << 10;

/// Its results can stand in for others, since nothing writes them or takes them out of the step.
bool makes_shareable_values(const Op& op, const Uses& uses) {
  return is_pure(op) && op.writes.empty() && !OpInfo(*op.handle).only_allocates &&
         std::ranges::none_of(op.made, [&](ValueId value) {
           return uses.lasts[value] || uses.is_overwritten[value];
         });
}

/// Some kernels take another path when two of their operands are the same memory.
bool share_a_reader(const Op& left, const Op& right, const Uses& uses) {
  return !std::ranges::equal(left.made, right.made, [&](ValueId one, ValueId other) {
    return std::ranges::find_first_of(uses.readers[one], uses.readers[other]) ==
           uses.readers[one].end();
  });
}

using Storages = std::unordered_map<ValueId, c10::Storage>;

/// Runs an op that writes nothing, and adds what it makes to `known`.
void compute(const Program& program, const Op& op, Storages& known) {
  const KernelScope kernels;
  torch::jit::Stack stack = copy_arguments(op.arguments, op.operands);
  for (const Operand& operand : op.operands) {
    const auto& [value, meta] = operand.ref;
    set_operand(stack, operand,
                value == kNone ? make_dataless_tensor(operand.device, meta)
                               : make_tensor(known.contains(value) ? known[value]
                                                                   : program.values[value].constant,
                                             meta));
  }
  op.mode.call(*op.handle, stack);
  known[op.made[0]] = stack[0].toTensor().storage();
}

bool returns_one_tensor(const Op& op) {
  return op.made.size() == 1 && op.results.size() == 1 &&
         op.handle->schema().returns()[0].type()->kind() == c10::TypeKind::TensorType;
}

/// The ops behind a value in their order, or nothing if it depends on more than constants.
std::optional<std::set<OpId>> ops_behind(const Program& program, ValueId last) {
  std::set<OpId> ops;
  for (std::vector<ValueId> open{last}; !open.empty();) {
    const Value& value = program.values[open.back()];
    open.pop_back();
    if (value.origin == Value::Origin::kConstant) {
      continue;
    }
    const Op* op = value.producer == kNone ? nullptr : &program.ops[value.producer];
    if (op == nullptr || !is_pure(*op) || !op->writes.empty() || !returns_one_tensor(*op) ||
        OpInfo(*op->handle).only_allocates || value.bytes > kLargestBytesBehindGuard) {
      return std::nullopt;
    }
    const bool is_new = ops.insert(value.producer).second;
    for (const Operand& operand : op->operands) {
      if (is_new && operand.ref.value != kNone) {
        open.push_back(operand.ref.value);
      }
    }
  }
  return ops;
}

}  // namespace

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

void cse(Program& program) {
  Uses uses(program);
  std::vector<ValueId> replacements(program.values.size(), kNone);
  std::unordered_map<std::string, std::vector<const Op*>> earlier;
  for (Op& op : program.ops) {
    if (!makes_shareable_values(op, uses)) {
      continue;
    }
    std::string key =
        format("{} {} {} {}", op.name, op.in_backward, op.recompute_id, op.excluded_from_recompute);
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
      const ValueId kept = replacements[op.made[index]] = (*same)->made[index];
      std::ranges::copy(uses.readers[op.made[index]], std::back_inserter(uses.readers[kept]));
    }
  }
  replace_values(program, replacements);
  dce(program);
}

void fold_guards(Program& program) {
  for (Op& guard : program.ops) {
    if (guard.name != "aten::_local_scalar_dense" || guard.operands.empty() ||
        guard.operands[0].device.is_cpu()) {
      continue;
    }
    Operand& operand = guard.operands[0];
    const std::optional<std::set<OpId>> ops = ops_behind(program, operand.ref.value);
    if (!ops) {
      continue;
    }
    Storages known{{operand.ref.value, program.values[operand.ref.value].constant}};
    for (const OpId id : *ops) {
      compute(program, program.ops[id], known);
    }
    const KernelScope kernels;
    const at::Tensor copy = make_tensor(known[operand.ref.value], operand.ref.meta).cpu();
    operand.device = c10::kCPU;
    operand.ref = {.value = static_cast<ValueId>(program.values.size()),
                   .meta = TensorMeta::of(copy)};
    program.values.push_back({.origin = Value::Origin::kConstant,
                              .bytes = static_cast<std::int64_t>(copy.storage().nbytes()),
                              .type_name = operand.ref.meta.type_name(),
                              .constant = copy.storage()});
    guard.mode = {};
  }
  dce(program);
}

void fold_constants(Program& program) {
  const Uses uses(program);
  const auto is_known = [&](const Operand& operand) {
    return operand.ref.value == kNone ||
           program.values[operand.ref.value].origin == Value::Origin::kConstant;
  };
  std::int64_t room = kMostFoldedBytes;
  std::vector<Op> ops;
  for (Op& op : program.ops) {
    if (returns_one_tensor(op) &&
        program.values[op.made[0]].bytes <= std::min(room, kLargestFoldedBytes) &&
        std::ranges::all_of(op.operands, is_known) && makes_shareable_values(op, uses)) {
      room -= program.values[op.made[0]].bytes;
      Storages known;
      compute(program, op, known);
      program.values[op.made[0]].origin = Value::Origin::kConstant;
      program.values[op.made[0]].constant = known[op.made[0]];
    } else {
      ops.push_back(std::move(op));
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
