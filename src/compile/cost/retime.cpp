#include "compile/cost/retime.h"

#include <algorithm>
#include <vector>

#include "ir/axes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr double kShortestRetimedSeconds = 5e-5;

/// Whether dummy operands are safe for the op.
bool can_profile(const Op& op) {
  const auto holds_numbers = [](const Operand& operand) {
    return c10::isFloatingType(operand.ref.meta.dtype);
  };
  return is_pure(op) && std::ranges::all_of(op.operands, holds_numbers) &&
         (op.has(OpFact::kConvolution) || op.has(OpFact::kBatchNorm) || axes_of(op));
}

}  // namespace

void retime(Program& program, OpProfiler& profiler) {
  std::vector<Op*> others;
  std::vector<double> ratios;
  for (Op& op : program.ops) {
    if (op.cost.is_estimated) {
      continue;
    }
    if (op.cost.seconds < kShortestRetimedSeconds || !can_profile(op)) {
      others.push_back(&op);
      continue;
    }
    const double seconds = profiler.profile(op).seconds;
    if (!op.has(OpFact::kConvolution)) {
      ratios.push_back(seconds / op.cost.seconds);
    }
    op.cost.seconds = seconds;
  }
  if (ratios.empty()) {
    return;
  }
  // The upper quartile, as equal calls will share the best of their times anyway.
  const auto typical = ratios.begin() + (3 * std::ssize(ratios) / 4);
  std::ranges::nth_element(ratios, typical);
  for (Op* op : others) {
    op->cost.seconds *= *typical;
  }
}

void retime_convolutions(Program& program, OpProfiler& profiler) {
  for (Op& op : program.ops) {
    if (op.has(OpFact::kConvolution) && program.device.is_cpu()) {
      op.cost.seconds = std::min(op.cost.seconds, profiler.profile(op).seconds);
    }
  }
}

}  // namespace refleet::detail
