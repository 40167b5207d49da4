#include "ir/reuse.h"

#include <torch/csrc/autograd/utils/grad_layout_contract.h>

#include <algorithm>

#include "backend/backend.h"
#include "interop/dispatch/op_info.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

std::optional<Reuse> reuse_as_gradient(const Program& program, const Operand& gradient,
                                       const at::Tensor& leaf) {
  if (is_whole_intermediate(program, gradient.ref) &&
      torch::autograd::utils::obeys_layout_contract(
          make_dataless_tensor(gradient.device, gradient.ref.meta), leaf)) {
    return Reuse{.overload = std::nullopt, .candidates = {gradient.ref.value}};
  }
  return std::nullopt;
}

/// Only its first result can take an operand's place.
std::optional<Reuse> reuse_in_kernel(const Program& program, const Op& op, const FusedExpr& expr) {
  const TensorMeta& result = op.results[0].meta;
  Reuse reuse{.overload = c10::Dispatcher::singleton().findSchema({"refleet::fused", "out"})};
  for (const Operand& operand : op.operands) {
    const ValueId value = operand.ref.value;
    const auto lines_up = [&](const Operand& other) {
      const FusedExpr::Load& load = expr.loads[other.element];
      return other.ref.value != value ||
             (expr.reads_in_order(load) && other.ref.meta.extent_bytes() == result.extent_bytes());
    };
    if (!expr.results[0].is_per_row && is_whole_intermediate(program, operand.ref) &&
        std::ranges::all_of(op.operands, lines_up) &&
        std::ranges::count(reuse.candidates, value) == 0) {
      reuse.candidates.push_back(value);
    }
  }
  return reuse.candidates.empty() ? std::nullopt : std::optional(reuse);
}

}  // namespace

std::optional<Reuse> find_reuse(const Program& program, const Op& op,
                                std::span<const at::Tensor> inputs) {
  if (!op.handle) {
    return reuse_as_gradient(program, op.operands[0], inputs[op.leaf]);
  }
  if (op.name == "refleet::fused") {
    return reuse_in_kernel(program, op, fused_kernel_in(op.arguments[1])->expr());
  }
  if (op.guard || op.rng || !op.writes.empty() || op.made.size() != 1 || op.results.size() != 1 ||
      !is_whole_intermediate(program, op.results[0])) {
    return std::nullopt;
  }
  const TensorMeta& result = op.results[0].meta;
  const c10::Device device = program.values[op.made[0]].device;
  Reuse reuse;
  for (const Operand& operand : op.operands) {
    const ValueId value = operand.ref.value;
    // Each element must be read only where it is then written.
    const auto lines_up = [&](const Operand& other) {
      return other.ref.value != value || other.ref.meta == result;
    };
    if (is_whole_intermediate(program, operand.ref) && operand.device == device &&
        std::ranges::all_of(op.operands, lines_up) &&
        std::ranges::count(reuse.candidates, value) == 0) {
      reuse.candidates.push_back(value);
    }
  }
  if (!reuse.candidates.empty()) {
    reuse.overload = overwriting_overload(*op.handle, op.arguments, result.sizes, device);
  }
  return reuse.overload ? std::optional(reuse) : std::nullopt;
}

}  // namespace refleet::detail
