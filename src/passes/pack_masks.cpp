#include "passes/pack_masks.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "kernels/mask_packing.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kSmallestPackedBytes = 16 << 10;

/// Whether the op writes the whole of one value in place, and so makes `made[0]`.
bool rewrites_whole_value(const Program& program, const Op& op) {
  if (op.writes.size() != 1 || op.made.size() != 1 || op.operands.empty()) {
    return false;
  }
  const Value& value = program.values[op.made[0]];
  const TensorRef& target = op.operands[0].ref;
  return target.value == op.writes[0].before && value.device.is_cpu() &&
         value.bytes >= kSmallestPackedBytes && target.geometry.covers(value.bytes) &&
         c10::isFloatingType(target.geometry.dtype) && c10::elementSize(target.geometry.dtype) > 1;
}

/// Dropout draws zeros and ones, then divides them by the share that it keeps.
bool is_scaled_mask(const Program& program, const Op& op) {
  if (op.name != "aten::div_.Scalar" || !rewrites_whole_value(program, op) ||
      !op.arguments[1].isDouble() || op.arguments[1].toDouble() < 1e-4 ||
      !std::isfinite(op.arguments[1].toDouble())) {
    return false;
  }
  const OpId producer = program.values[op.writes[0].before].producer;
  if (producer == kNone) {
    return false;
  }
  const Op& draw = program.ops[producer];
  return draw.name.starts_with("aten::bernoulli_.") && rewrites_whole_value(program, draw) &&
         draw.operands[0].ref.geometry.dtype == op.operands[0].ref.geometry.dtype;
}

Geometry flat(c10::ScalarType dtype, std::int64_t numel) {
  return {.dtype = dtype, .sizes = {numel}, .strides = {1}};
}

/// Either op makes one pass over the mask, as the division does, so it gets that op's time.
Op make_op(const c10::OperatorHandle& handle, const Op& scale, TensorRef operand,
           TensorRef result) {
  Op op;
  op.handle = handle;
  op.name = handle.schema().name();
  op.arguments.resize(1);
  op.operands.push_back({.ref = std::move(operand)});
  op.made = {result.value};
  op.results.push_back(std::move(result));
  op.in_backward = scale.in_backward;
  op.recompute_id = scale.recompute_id;
  op.excluded_from_recompute = scale.excluded_from_recompute;
  op.origin = scale.origin;
  op.seconds = scale.seconds;
  return op;
}

/// The unpacked copy takes the mask's id, so that no reader has to change.
void append_packed(Program& program, Op scale, std::vector<Op>& ops) {
  const ValueId mask = scale.made[0];
  const auto drawn = static_cast<ValueId>(program.values.size());
  const ValueId packed = drawn + 1;
  const Geometry whole = flat(scale.results[0].geometry.dtype, scale.results[0].geometry.numel());
  const Geometry bits = flat(whole.dtype, packed_mask_numel(whole.numel(), whole.dtype));
  program.values.push_back(program.values[mask]);
  program.values.push_back({.bytes = bits.extent_bytes(), .type_name = bits.type_name()});

  scale.made[0] = scale.writes[0].after = scale.results[0].value = drawn;
  Op pack = make_op(pack_mask_op(), scale, {.value = drawn, .geometry = whole},
                    {.value = packed, .geometry = bits});
  Op unpack = make_op(unpack_mask_op(), scale, {.value = packed, .geometry = bits},
                      {.value = mask, .geometry = whole});
  unpack.arguments.emplace_back(whole.numel());
  ops.push_back(std::move(scale));
  ops.push_back(std::move(pack));
  ops.push_back(std::move(unpack));
}

}  // namespace

void pack_masks(Program& program) {
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (is_scaled_mask(program, op)) {
      append_packed(program, op, ops);
    } else {
      ops.push_back(op);
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
