// Computes, while compiling, what depends on none of the step's inputs.
#include <algorithm>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "compile/passes/passes.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kMaxFoldedBytes = 4 << 10;
/// The limit for each value on the way to a guard's operand. All of those are held at once.
constexpr std::int64_t kMaxBytesBehindGuard = 4 << 20;
constexpr std::int64_t kMaxTotalFoldedBytes = 64 << 10;

using FoldedStorages = std::unordered_map<ValueId, c10::Storage>;

/// Runs an op that writes nothing, and adds what it makes to `known`.
void evaluate_op(const Program& program, const Op& op, FoldedStorages& known) {
  const KernelScope kernels;
  torch::jit::Stack stack = bind_operands(op, [&](const Operand& operand) {
    const auto& [value, meta] = operand.ref;
    return make_tensor(known.contains(value) ? known[value] : program.values[value].constant, meta);
  });
  invoke(op.call(), stack);
  known[op.made[0]] = stack[0].toTensor().storage();
}

bool returns_one_tensor(const Op& op) {
  return op.made.size() == 1 && op.results.size() == 1 &&
         op.call().handle.schema().returns()[0].type()->kind() == c10::TypeKind::TensorType;
}

/// The ops that compute a value, in order, or nothing if it depends on more than constants.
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
        OpInfo(op->call().handle).only_allocates || value.bytes > kMaxBytesBehindGuard) {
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

void fold_guards(Program& program) {
  for (Op& guard : program.ops) {
    if (guard.name() != "aten::_local_scalar_dense" || guard.operands.empty() ||
        !supports(guard.operands[0].device, Feature::kAsynchronous)) {
      continue;
    }
    Operand& operand = guard.operands[0];
    const std::optional<std::set<OpId>> ops = ops_behind(program, operand.ref.value);
    if (!ops) {
      continue;
    }
    FoldedStorages known{{operand.ref.value, program.values[operand.ref.value].constant}};
    for (const OpId id : *ops) {
      evaluate_op(program, program.ops[id], known);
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
    guard.call().mode = {};
  }
  dce(program);
}

void fold_constants(Program& program) {
  const Uses uses(program);
  const auto is_known = [&](const Operand& operand) {
    return operand.ref.value == kNone ||
           program.values[operand.ref.value].origin == Value::Origin::kConstant;
  };
  std::int64_t bytes_left = kMaxTotalFoldedBytes;
  replace_ops(program, [&](const Op& op, std::vector<Op>& /*ops*/) {
    if (!returns_one_tensor(op) ||
        program.values[op.made[0]].bytes > std::min(bytes_left, kMaxFoldedBytes) ||
        !std::ranges::all_of(op.operands, is_known) || !makes_shareable_values(op, uses)) {
      return false;
    }
    Value& value = program.values[op.made[0]];
    bytes_left -= value.bytes;
    FoldedStorages known;
    evaluate_op(program, op, known);
    value.origin = Value::Origin::kConstant;
    value.constant = known[op.made[0]];
    return true;
  });
}

}  // namespace refleet::detail
