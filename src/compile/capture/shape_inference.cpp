#include "compile/capture/shape_inference.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "backend/memory_meter.h"
#include "base/refusal.h"
#include "interop/tensor/fake_storage.h"
#include "ir/axes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

bool moves_between_devices(const Op& op, c10::Device device) {
  return std::ranges::any_of(op.call().arguments, [&](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().type() != device.type();
  });
}

}  // namespace

ShapeInference::ShapeInference(const Program& program, std::int64_t large_bytes, bool is_timed)
    : program_(program),
      large_bytes_(large_bytes),
      profiler_(program, {}, kUnlimitedBytes, kUnlimitedBytes, is_timed) {}

bool ShapeInference::sketch(Op& op, torch::jit::Stack& stack) {
  const auto& returns = op.call().handle.schema().returns();
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const auto is_on_device = [&](const Operand& operand) {
    return operand.device == program_.device;
  };
  if (large_bytes_ == kUnlimitedBytes || !std::ranges::all_of(returns, is_tensor) ||
      !std::ranges::all_of(op.operands, is_on_device) ||
      op.call().mode.device != program_.device.type() ||
      moves_between_devices(op, program_.device)) {
    return false;
  }
  const std::optional<OpSample> sample = OpSample::of(op, large_bytes_);
  if (!sample) {
    return false;
  }
  // Already, so that an error about the slab leads to a capture in full.
  has_sketched_ = true;
  const OpProfile profile = profiler_.profile(*sample);
  op.cost.seconds = profile.seconds;
  op.cost.is_estimated = op.is_inferred = true;
  // One that writes its first argument returns that.
  const bool writes = op.call().handle.schema().is_mutable();
  torch::jit::drop(stack, op.call().arguments.size() - (writes ? 1 : 0));
  for (std::size_t index = 0; index < profile.results.size() && !writes; ++index) {
    if (profile.results[index].bytes == 0) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const TensorMeta& whole = profile.results[index].meta;
    const c10::Storage storage = make_fake_storage(program_.device, whole.extent_bytes());
    if (whole.extent_bytes() <= large_bytes_) {
      materialize_fake_storage(*storage.unsafeGetStorageImpl());
    }
    stack.emplace_back(make_tensor(storage, whole));
  }
  return true;
}

bool ShapeInference::is_nonsense(const Operand& operand) const {
  const ValueId value = operand.ref.value;
  return value != kNone && value < std::ssize(is_nonsense_) && is_nonsense_[value];
}

bool ShapeInference::reads_nonsense(const Op& op) const {
  return std::ranges::any_of(op.operands, [&](const Operand& own) { return is_nonsense(own); });
}

void ShapeInference::require_safe_operands(const Op& op) const {
  const auto may_be_index = [&](const Operand& operand) {
    return is_nonsense(operand) &&
           c10::isIntegralType(operand.ref.meta.dtype, /*includeBool=*/false);
  };
  if (program_.device.is_cpu() || !reads_nonsense(op)) {
    return;
  }
  const bool takes_any_integers = (axes_of(op) && !op.name().starts_with("aten::nll_loss")) ||
                                  op.has(OpFact::kTakesAnyIntegers);
  if (op.has(OpFact::kAssertsOnValues) ||
      (!takes_any_integers && std::ranges::any_of(op.operands, may_be_index))) {
    throw Refusal("it checks or indexes with values that were not computed", "Capture it in full");
  }
}

void ShapeInference::require_real_operands(const Op& op) const {
  const auto is_hollow = [&](const Operand& operand) {
    return has_sketched_ && operand.ref.value != kNone &&
           producer_of(program_, operand.ref.value) != nullptr &&
           is_wide(program_.values[operand.ref.value]);
  };
  if (reads_nonsense(op) || std::ranges::any_of(op.operands, is_hollow)) {
    throw Refusal("it looks at values that were not computed", "Capture it in full");
  }
}

void ShapeInference::follow(const Op& op) {
  if (op.guard) {
    require_real_operands(op);
  }
  const bool makes_nonsense = op.is_inferred || reads_nonsense(op);
  is_nonsense_.resize(program_.values.size());
  for (const ValueId value : op.made) {
    is_nonsense_[value] = makes_nonsense;
  }
}

}  // namespace refleet::detail
