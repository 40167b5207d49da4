// The fields that a program's text gives in braces, as in `{in_backward seconds=0.5}`. The printer
// and the parser both walk these lists, so a new field needs one line here to be written and read.
#pragma once

#include <concepts>
#include <type_traits>

#include "backend/fused_expr.h"
#include "ir/program.h"

namespace refleet::detail {

/// The printer's objects are const, and the parser's are not.
template <typename Given, typename Wanted>
concept Is = std::same_as<std::remove_const_t<Given>, Wanted>;

void for_each_field(Is<Program> auto& program, const auto& visit) {
  visit("device", program.device);
  visit("generators", program.generators);
  visit("generator_states", program.generator_states);
  visit("scope_ends", program.scope_ends);
}

void for_each_field(Is<GeneratorUse> auto& use, const auto& visit) {
  visit("device", use.generator);
  visit("initial_state", use.initial_state);
  visit("final_state", use.final_state);
}

void for_each_field(Is<ScopeEnd> auto& end, const auto& visit) {
  visit("name", end.name);
  visit("ops_before", end.ops_before);
}

void for_each_field(Is<Input> auto& input, const auto& visit) {
  visit("bumps_version", input.bumps_version);
}

void for_each_field(Is<Value> auto& value, const auto& visit) {
  visit("bytes", value.bytes);
  visit("device", value.device);
}

void for_each_field(Is<TensorMeta> auto& meta, const auto& visit) {
  visit("dtype", meta.dtype);
  visit("sizes", meta.sizes);
  visit("strides", meta.strides);
  visit("offset", meta.offset);
  visit("conjugated", meta.conjugated);
  visit("negated", meta.negated);
}

void for_each_field(Is<Operand> auto& operand, const auto& visit) {
  for_each_field(operand.ref.meta, visit);
  visit("device", operand.device);
  visit("requires_grad", operand.requires_grad);
}

void for_each_field(Is<RngUse> auto& use, const auto& visit) {
  visit("generator", use.generator);
  visit("state_before", use.state_before);
  visit("state_after", use.state_after);
  visit("argument", use.argument);
}

void for_each_field(Is<Op> auto& op, const auto& visit) {
  if (op.is_call()) {
    visit("rng", op.call().rng);
    visit("grad_enabled", op.call().mode.grad_enabled);
    visit("autocast", op.call().mode.autocast);
    visit("autocast_device", op.call().mode.device);
    visit("keys", op.call().mode.keys);
  }
  visit("guard", op.guard);
  visit("has_side_effect", op.has_side_effect);
  visit("is_inferred", op.is_inferred);
  visit("in_backward", op.source.in_backward);
  visit("recompute_id", op.source.recompute_id);
  visit("excluded_from_recompute", op.source.excluded_from_recompute);
  visit("tile_group", op.source.tile.group);
  visit("tile", op.source.tile.index);
  visit("module", op.source.module);
  visit("location", op.source.location);
  visit("seconds", op.cost.seconds);
  visit("temporary_bytes", op.cost.temporary_bytes);
  visit("is_estimated", op.cost.is_estimated);
  visit("plain_bytes", op.plain_bytes);
  visit("packs_bytes", op.packs_bytes);
}

void for_each_field(Is<FusedExpr> auto& expr, const auto& visit) {
  visit("sizes", expr.sizes);
  visit("nodes", expr.nodes);
  visit("loads", expr.loads);
  visit("ranges", expr.ranges);
  visit("constants", expr.constants);
  visit("results", expr.results);
  visit("exact", expr.exact);
}

void for_each_field(Is<FusedExpr::Node> auto& node, const auto& visit) {
  visit("op", node.op);
  visit("dtype", node.dtype);
  visit("operands", node.operands);
  visit("index", node.index);
}

void for_each_field(Is<FusedExpr::Load> auto& load, const auto& visit) {
  visit("dtype", load.dtype);
  visit("strides", load.strides);
  visit("ranges", load.ranges);
  visit("mask_first", load.mask_first);
}

void for_each_field(Is<FusedExpr::Range> auto& range, const auto& visit) {
  visit("axis", range.axis);
  visit("first", range.first);
  visit("end", range.end);
}

void for_each_field(Is<FusedExpr::Result> auto& result, const auto& visit) {
  visit("node", result.node);
  for_each_field(result.meta, visit);
  visit("is_per_row", result.is_per_row);
}

}  // namespace refleet::detail
