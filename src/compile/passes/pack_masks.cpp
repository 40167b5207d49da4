// Packs values that backward needs and that hold little information, such as masks. Ops to pack and
// unpack follow the producer, so the planner can keep the small value and unpack it again.
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/ops/mask_packing.h"
#include "compile/passes/passes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// The time of drawing in bulk, as a share of that of ATen's Bernoulli kernel.
constexpr double kBulkShareOfTime = 0.2;

/// Whether the op overwrites all of one mask that is worth packing, and so makes `made[0]`.
bool overwrites_mask(const Program& program, const Op& op) {
  if (op.writes.size() != 1 || op.made.size() != 1 || op.operands.empty()) {
    return false;
  }
  const TensorRef& target = op.operands[0].ref;
  const ValueId before = op.writes[0].before;
  return target.value == before && is_whole_intermediate(program, target) &&
         is_packable_mask(target.meta, op.operands[0].device, program.values[before].bytes);
}

/// Dropout draws zeros and ones, then divides them by the keep probability. If `scale` is that
/// division, returns the draw, and else null.
const Op* draw_behind(const Program& program, const Op& scale) {
  if (scale.name() != "aten::div_.Scalar" || !overwrites_mask(program, scale) ||
      !scale.call().arguments[1].isDouble() || scale.call().arguments[1].toDouble() < 1e-4 ||
      !std::isfinite(scale.call().arguments[1].toDouble())) {
    return nullptr;
  }
  const Op* draw = producer_of(program, scale.writes[0].before);
  const bool matches = draw->name().starts_with("aten::bernoulli_.") &&
                       overwrites_mask(program, *draw) &&
                       draw->operands[0].ref.meta.dtype == scale.operands[0].ref.meta.dtype;
  return matches ? draw : nullptr;
}

TensorRef flattened(const TensorRef& ref) {
  return {.value = ref.value, .meta = contiguous_meta(ref.meta.dtype, {ref.meta.numel()})};
}

TensorRef add_packed_result(Program& program, Op& op, const TensorMeta& mask) {
  const std::int64_t numel = packed_mask_numel(mask.numel(), mask.dtype);
  op.packs_bytes = mask.extent_bytes();
  return add_result(program, op, contiguous_meta(mask.dtype, {numel}), c10::kCPU);
}

/// Unpacking makes one pass over the mask, so it gets the time of `like`, which does too.
Op make_unpack(const Program& program, const Op& like, const TensorRef& packed,
               std::int64_t numel) {
  Op unpack = make_op(program, like, "refleet::unpack_mask", {packed, 0, numel});
  unpack.cost = {.seconds = like.cost.seconds};
  return unpack;
}

/// The unpacked copy takes the mask's id, so that no reader has to change.
void append_packed_dropout(Program& program, Op scale, std::vector<Op>& ops) {
  const TensorRef mask = flattened(scale.results[0]);
  const auto drawn = static_cast<ValueId>(program.values.size());
  program.values.push_back(program.values[mask.value]);
  scale.made[0] = scale.writes[0].after = scale.results[0].value = drawn;
  Op pack = make_op(program, scale, "refleet::pack_mask", {flattened(scale.results[0])});
  pack.cost = {.seconds = scale.cost.seconds};
  const TensorRef packed = add_packed_result(program, pack, mask.meta);
  Op unpack = make_unpack(program, scale, packed, mask.meta.numel());
  take_over(unpack, mask);
  ops.insert(ops.end(), {std::move(scale), std::move(pack), std::move(unpack)});
}

/// The one op of backward that reads the value, or kNone.
OpId only_backward_reader(const Program& program, const Uses& uses, ValueId value) {
  const std::vector<OpId>& readers = uses.readers[value];
  const auto in_backward = [&](OpId id) { return program.ops[id].source.in_backward; };
  const bool is_one = !uses.lasts[value] && std::ranges::count_if(readers, in_backward) == 1;
  return is_one ? readers.back() : kNone;
}

/// ReLU's backward needs only the signs of its result. That helps only if `reader` is the result's
/// one reader in backward, since the signs would otherwise be kept on top of it.
void append_packed_signs(Program& program, const Op& relu, Op& reader, OpProfiler& profiler,
                         std::vector<Op>& ops) {
  const TensorRef& result = relu.results[0];
  if (reader.name() != "aten::threshold_backward" ||
      !reader.call().arguments[2].toScalar().equal(0) || reader.operands.size() != 2 ||
      reader.operands[0].ref.value == result.value ||
      !supports(reader.operands[1].device, Feature::kHandWrittenOps) ||
      reader.operands[1].ref.meta.dtype != at::kFloat || result.meta.dtype != at::kFloat) {
    return;
  }
  Op pack = make_op(program, relu, "refleet::pack_positive", {flattened(result)});
  const TensorRef packed = add_packed_result(program, pack, result.meta);
  profiler.measure(pack);
  Op unpack = make_unpack(program, pack, packed, result.meta.numel());
  reader.operands[1].ref.value =
      add_result(program, unpack, flattened(result).meta, c10::kCPU).value;
  ops.insert(ops.end(), {std::move(pack), std::move(unpack)});
}

void append_packed_indices(Program& program, const Op& pool, Op& reader, OpProfiler& profiler,
                           std::vector<Op>& ops) {
  const c10::DimVector& sizes = pool.operands[0].ref.meta.sizes;
  const std::int64_t plane = sizes.back() * sizes[sizes.size() - 2];
  if (reader.name() != "aten::max_pool2d_with_indices_backward" ||
      reader.operands.back().ref != pool.results[1] ||
      plane > std::numeric_limits<std::int32_t>::max()) {
    return;
  }
  const bool is_small = plane <= std::numeric_limits<std::int16_t>::max();
  Op narrow =
      make_op(program, pool, "aten::_to_copy", {pool.results[1], is_small ? at::kShort : at::kInt});
  narrow.packs_bytes = pool.results[1].meta.extent_bytes();
  Op restore =
      make_op(program, pool, "aten::_to_copy", {profiler.complete(program, narrow), at::kLong});
  reader.operands.back().ref = profiler.complete(program, restore);
  ops.insert(ops.end(), {std::move(narrow), std::move(restore)});
}

/// Packs a boolean mask. Both directions are cheap only once they become generated kernels.
void append_packed_flags(Program& program, const Op& op, const TensorRef& mask, Op& reader,
                         std::vector<Op>& ops) {
  constexpr std::int64_t kBitsPerByte = 8;
  const std::int64_t bytes = mask.meta.numel() / kBitsPerByte;
  if (mask.meta.numel() % kBitsPerByte != 0 || !reader.writes.empty() ||
      program.values[mask.value].device != program.device) {
    return;
  }
  const TensorMeta rows = contiguous_meta(at::kBool, {bytes, kBitsPerByte});
  Op pack =
      make_op(program, op, "refleet::pack_bits", {TensorRef{.value = mask.value, .meta = rows}});
  pack.packs_bytes = rows.extent_bytes();
  const TensorRef packed =
      add_result(program, pack, contiguous_meta(at::kByte, {bytes}), program.device);
  Op unpack = make_op(program, op, "refleet::unpack_bits", {packed});
  const ValueId unpacked = add_result(program, unpack, rows, program.device).value;
  for (Operand& operand : reader.operands) {
    operand.ref.value = operand.ref.value == mask.value ? unpacked : operand.ref.value;
  }
  ops.insert(ops.end(), {std::move(pack), std::move(unpack)});
}

}  // namespace

void draw_packed_masks(Program& program) {
  const KernelScope kernels;
  const Uses uses(program);
  for (Op& scale : program.ops) {
    const Op* draw = draw_behind(program, scale);
    // We know the order in which ATen draws only for a contiguous tensor.
    if (draw == nullptr || draw->name() != "aten::bernoulli_.float" || !draw->rng() ||
        uses.readers[draw->made[0]].size() > 1 || uses.lasts[draw->made[0]] ||
        !same_layout(draw->results[0].meta,
                     contiguous_meta(at::kFloat, draw->results[0].meta.sizes))) {
      continue;
    }
    const TensorRef mask = flattened(scale.results[0]);
    const std::int64_t numel = mask.meta.numel();
    Op packing = make_op(
        program, *draw, "refleet::draw_mask",
        {numel, draw->call().arguments[1], scale.call().arguments[1], draw->call().arguments[2]});
    packing.call().rng = draw->call().rng;
    packing.call().rng->argument = static_cast<int>(packing.call().arguments.size()) - 1;
    packing.cost = can_draw_in_bulk() ? OpCost{.seconds = kBulkShareOfTime * draw->cost.seconds}
                                      : OpCost{.seconds = draw->cost.seconds,
                                               .temporary_bytes = mask.meta.extent_bytes()};
    scale = make_unpack(program, scale, add_packed_result(program, packing, mask.meta), numel);
    take_over(scale, mask);
    program.ops[draw - program.ops.data()] = std::move(packing);
  }
  dce(program);
}

void pack_saved_values(Program& program, OpProfiler& profiler) {
  const Uses uses(program);
  std::vector<Op> ops;
  for (const Op& op : program.ops) {
    if (draw_behind(program, op) != nullptr) {
      append_packed_dropout(program, op, ops);
      continue;
    }
    ops.push_back(op);
    if (op.source.in_backward || op.results.empty() ||
        !is_whole_intermediate(program, op.results.back()) ||
        program.values[op.results.back().value].bytes < kMinPackedBytes) {
      continue;
    }
    const TensorRef& saved = op.results.back();
    const OpId reader = only_backward_reader(program, uses, saved.value);
    if (reader == kNone) {
      continue;
    }
    if (op.name() == "aten::relu" || op.name() == "aten::relu_") {
      append_packed_signs(program, op, program.ops[reader], profiler, ops);
    } else if (op.name() == "aten::max_pool2d_with_indices") {
      append_packed_indices(program, op, program.ops[reader], profiler, ops);
    } else if (saved.meta.dtype == at::kBool && !op.made.empty() && saved.value == op.made.back() &&
               supports(program.device, Feature::kGeneratedKernels)) {
      append_packed_flags(program, op, saved, program.ops[reader], ops);
    }
  }
  program.set_ops(std::move(ops));
}

}  // namespace refleet::detail
