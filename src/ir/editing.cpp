#include "ir/editing.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <string>

namespace refleet::detail {

std::optional<c10::OperatorHandle> find_operator(std::string_view name) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchema(
      {std::string(name.substr(0, dot)), std::string(name.substr(std::min(dot + 1, name.size())))});
}

Op make_op(const Program& program, const Op& like, std::string_view name,
           const std::vector<NewArgument>& arguments) {
  Op op{.kind = Call(find_operator(name).value()),
        .source = like.source,
        .cost = {.is_estimated = true}};
  const auto add_operand = [&](const TensorRef& ref, int element) {
    op.operands.push_back({.argument = static_cast<int>(op.call().arguments.size()),
                           .element = element,
                           .ref = ref,
                           .device = program.values[ref.value].device});
  };
  for (const NewArgument& argument : arguments) {
    if (const auto* ref = std::get_if<TensorRef>(&argument)) {
      add_operand(*ref, kNone);
      op.call().arguments.emplace_back();
    } else if (const auto* refs = std::get_if<std::vector<TensorRef>>(&argument)) {
      for (int element = 0; element < std::ssize(*refs); ++element) {
        add_operand((*refs)[element], element);
      }
      op.call().arguments.emplace_back(std::vector<at::Tensor>(refs->size()));
    } else {
      op.call().arguments.push_back(std::get<c10::IValue>(argument));
    }
  }
  for (const c10::Argument& missing :
       std::span(op.call().handle.schema().arguments()).subspan(arguments.size())) {
    op.call().arguments.push_back(missing.default_value().value());
  }
  return op;
}

TensorRef add_result(Program& program, Op& op, const TensorMeta& meta, c10::Device device) {
  op.made.push_back(static_cast<ValueId>(program.values.size()));
  program.values.push_back(
      {.bytes = meta.extent_bytes(), .device = device, .type_name = meta.type_name()});
  return op.results.emplace_back(op.made.back(), meta);
}

void take_over(Op& op, const TensorRef& existing) {
  op.made = {existing.value};
  op.results = {existing};
}

NewArgument argument_of(const Op& op, int position) {
  const auto operand = std::ranges::find(op.operands, position, &Operand::argument);
  return operand == op.operands.end() ? NewArgument(op.call().arguments[position])
                                      : NewArgument(operand->ref);
}

void replace_values(Program& program, std::span<const ValueId> replacements) {
  const auto replace = [&](ValueId& value) {
    if (value != kNone && value < std::ssize(replacements) && replacements[value] != kNone) {
      value = replacements[value];
    }
  };
  for (Op& op : program.ops) {
    for (Operand& operand : op.operands) {
      replace(operand.ref.value);
    }
    for (Write& write : op.writes) {
      replace(write.before);
    }
    for (TensorRef& result : op.results) {
      replace(result.value);
    }
  }
  for (TensorRef& output : program.outputs) {
    replace(output.value);
  }
  for (Input& input : program.inputs) {
    replace(input.final_value);
  }
}

Uses::Uses(const Program& program)
    : readers(program.values.size()),
      lasts(program.values.size()),
      is_overwritten(program.values.size()) {
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    for (const Operand& operand : program.ops[id].operands) {
      const ValueId value = operand.ref.value;
      if (value != kNone && (readers[value].empty() || readers[value].back() != id)) {
        readers[value].push_back(id);
      }
    }
    for (const Write& write : program.ops[id].writes) {
      is_overwritten[write.before] = true;
    }
  }
  for (const TensorRef& output : program.outputs) {
    lasts[output.value] = true;
  }
  for (const Input& input : program.inputs) {
    lasts[input.final_value] = true;
  }
}

bool makes_shareable_values(const Op& op, const Uses& uses) {
  return is_pure(op) && op.writes.empty() && !OpInfo(op.call().handle).only_allocates &&
         std::ranges::none_of(op.made, [&](ValueId value) {
           return uses.lasts[value] || uses.is_overwritten[value];
         });
}

bool is_whole_intermediate(const Program& program, const TensorRef& ref) {
  return ref.value != kNone && program.values[ref.value].origin == Value::Origin::kOp &&
         ref.meta.covers(program.values[ref.value].bytes);
}

const Op* producer_of(const Program& program, ValueId value) {
  const OpId id = value == kNone ? kNone : program.values[value].producer;
  return id == kNone ? nullptr : &program.ops[id];
}

FusedKernel* fused_kernel_of(const Op& op) {
  return op.name() == "refleet::fused" ? fused_kernel_in(op.call().arguments[1]) : nullptr;
}

TensorMeta contiguous_meta(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return {
      .dtype = dtype, .sizes = c10::DimVector(sizes), .strides = c10::contiguous_strides(sizes)};
}

bool same_layout(const TensorMeta& left, const TensorMeta& right) {
  if (left.dtype != right.dtype || left.sizes != right.sizes ||
      left.conjugated != right.conjugated || left.negated != right.negated) {
    return false;
  }
  for (std::size_t axis = 0; axis < left.sizes.size(); ++axis) {
    if (left.sizes[axis] != 1 && left.strides[axis] != right.strides[axis]) {
      return false;
    }
  }
  return true;
}

}  // namespace refleet::detail
