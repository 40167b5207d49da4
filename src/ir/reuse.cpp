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

/// The operands that a result may be written over. `lines_up` says whether the op reads each
/// element of an operand only where it then writes the result's.
template <typename LinesUp>
std::vector<ValueId> overwritable_operands(const Program& program, const Op& op,
                                           const LinesUp& lines_up) {
  std::vector<ValueId> values;
  for (const Operand& operand : op.operands) {
    const ValueId value = operand.ref.value;
    const auto is_safe = [&](const Operand& use) {
      return use.ref.value != value || lines_up(use);
    };
    if (is_whole_intermediate(program, operand.ref) && std::ranges::all_of(op.operands, is_safe) &&
        std::ranges::count(values, value) == 0) {
      values.push_back(value);
    }
  }
  return values;
}

}  // namespace

std::optional<Reuse> find_reuse(const Program& program, const Op& op,
                                std::span<const at::Tensor> inputs) {
  if (!op.is_call()) {
    return reuse_as_gradient(program, op.operands[0], inputs[op.grad_input()]);
  }
  Reuse reuse;
  if (const FusedKernel* kernel = fused_kernel_of(op)) {
    // Only the first result can take an operand's place.
    const FusedExpr& expr = kernel->expr();
    reuse.overload = find_operator("refleet::fused.out");
    reuse.candidates = overwritable_operands(program, op, [&](const Operand& use) {
      return !expr.results[0].is_per_row && expr.reads_in_order(expr.loads[use.element]) &&
             use.ref.meta.extent_bytes() == op.results[0].meta.extent_bytes();
    });
  } else if (!op.guard && op.rng() == nullptr && op.writes.empty() && op.made.size() == 1 &&
             op.results.size() == 1 && is_whole_intermediate(program, op.results[0])) {
    const TensorMeta& result = op.results[0].meta;
    const c10::Device device = program.values[op.made[0]].device;
    reuse.candidates = overwritable_operands(program, op, [&](const Operand& use) {
      return use.device == device && use.ref.meta == result;
    });
    if (!reuse.candidates.empty()) {
      reuse.overload = overwriting_overload(op.call().handle, op.call().arguments, result.sizes,
                                            device, supports(device, Feature::kInPlaceSoftmax));
    }
  }
  return reuse.overload && !reuse.candidates.empty() ? std::optional(reuse) : std::nullopt;
}

}  // namespace refleet::detail
