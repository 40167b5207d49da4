#include "ir/printer.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <vector>

#include "backend/backend.h"
#include "base/format.h"

namespace refleet::detail {
namespace {

std::string print_ref(const Program& program, const TensorRef& ref) {
  const std::string type = ref.meta.type_name();
  if (ref.value == kNone) {
    return "like " + type;
  }
  return type == program.values[ref.value].type_name ? format("%{}", ref.value)
                                                     : format("%{} as {}", ref.value, type);
}

std::string print_argument(const Program& program, const Op& op, const c10::IValue& item,
                           int argument, int element) {
  const auto operand = std::ranges::find_if(op.operands, [&](const Operand& candidate) {
    return candidate.argument == argument && candidate.element == element;
  });
  if (operand != op.operands.end()) {
    return print_ref(program, operand->ref);
  }
  if (item.isList()) {
    std::vector<std::string> elements;
    for (const c10::IValue& inner : item.toListRef()) {
      elements.push_back(
          print_argument(program, op, inner, argument, static_cast<int>(elements.size())));
    }
    return format("[{}]", c10::Join(", ", elements));
  }
  if (item.isTensor() && item.toTensor().defined() &&
      item.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    return describe_outcome(std::vector<c10::IValue>{item.toTensor().item()});
  }
  if (const FusedKernel* kernel = fused_kernel_in(item)) {
    return kernel->expr().summary();
  }
  return item.isGenerator() ? "generator" : describe_outcome({&item, 1});
}

std::string declare(const Program& program, ValueId value) {
  return format("%{}: {}", value, program.values[value].type_name);
}

}  // namespace

std::string print_op(const Program& program, const Op& op) {
  std::vector<std::string> made;
  made.reserve(op.made.size());
  for (const ValueId value : op.made) {
    made.push_back(declare(program, value));
  }
  std::vector<std::string> arguments;
  if (!op.is_call()) {
    arguments = {format("input {}", op.grad_input()), print_ref(program, op.operands[0].ref)};
  }
  for (int position = 0; op.is_call() && position < std::ssize(op.call().arguments); ++position) {
    arguments.push_back(
        print_argument(program, op, op.call().arguments[position], position, kNone));
  }
  std::string line = format("{}{}{}({})", c10::Join(", ", made), made.empty() ? "" : " = ",
                            op.name(), c10::Join(", ", arguments));
  for (const Write& write : op.writes) {
    line += format(" overwrites(%{} -> %{})", write.before, write.after);
  }
  if (op.rng()) {
    line += format(" draws(state {} -> {})", op.rng()->state_before, op.rng()->state_after);
  }
  if (op.guard) {
    line += format(" guard({})", *op.guard);
  }
  return line;
}

std::string to_text(const Program& program) {
  return print_program(program, {});
}

std::string print_program(const Program& program, const Schedule& schedule) {
  std::string text;
  for (std::size_t index = 0; index < program.inputs.size(); ++index) {
    text += format("{} = input {}\n", declare(program, program.inputs[index].value), index);
  }
  for (ValueId value = 0; value < std::ssize(program.values); ++value) {
    if (program.values[value].origin == Value::Origin::kConstant) {
      text += format("{} = constant\n", declare(program, value));
    }
  }
  std::vector<bool> ran(program.ops.size());
  for (const Instruction& instruction : schedule) {
    const OpId id = instruction.op;
    const Op& op = program.ops[id];
    text += print_op(program, op) + (ran[id] ? " recomputed" : "");
    if (op.source.recompute_id != kNone) {
      text += format(" {}_recompute_id={}", ran[id] ? "bwd" : "fwd", op.source.recompute_id);
    }
    if (op.source.tile.region != kNone) {
      text += format(" tile={}", op.source.tile.index);
    }
    if (instruction.reused != kNone) {
      text += format(" reuses(%{})", instruction.reused);
    }
    text += op.source.location.empty() ? "\n" : format("  # {}\n", op.source.location);
    for (const Collective& collective : instruction.collectives) {
      text += collective.text + '\n';
    }
    ran[id] = true;
  }
  for (const Input& input : program.inputs) {
    if (input.final_value != input.value) {
      text += format("store %{} in %{}\n", input.final_value, input.value);
    }
  }
  std::vector<std::string> outputs;
  outputs.reserve(program.outputs.size());
  for (const TensorRef& output : program.outputs) {
    outputs.push_back(print_ref(program, output));
  }
  return text + format("return {}\n", c10::Join(", ", outputs));
}

}  // namespace refleet::detail
