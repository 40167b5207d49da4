#include "compile/cost/retime.h"

#include <algorithm>
#include <vector>

#include "ir/axes.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr double kShortestRetimedSeconds = 5e-5;

bool is_convolution(const Op& op) {
  return op.name.starts_with("aten::convolution");
}

/// Any values will do for its operands.
bool can_probe(const Op& op) {
  const auto holds_numbers = [](const Operand& operand) {
    return c10::isFloatingType(operand.ref.meta.dtype);
  };
  return is_pure(op) && std::ranges::all_of(op.operands, holds_numbers) &&
         (is_convolution(op) || op.name.starts_with("aten::native_batch_norm") || axes_of(op));
}

}  // namespace

void retime(Program& program, OpProfiler& profiler) {
  std::vector<Op*> others;
  std::vector<double> ratios;
  for (Op& op : program.ops) {
    if (op.is_estimated) {
      continue;
    }
    if (op.seconds < kShortestRetimedSeconds || !can_probe(op)) {
      others.push_back(&op);
      continue;
    }
    const double seconds = profiler.profile(op).seconds;
    if (!is_convolution(op)) {
      ratios.push_back(seconds / op.seconds);
    }
    op.seconds = seconds;
  }
  if (ratios.empty()) {
    return;
  }
  // The upper quartile, as like calls will share the best of their times anyway.
  const auto typical = ratios.begin() + (3 * std::ssize(ratios) / 4);
  std::ranges::nth_element(ratios, typical);
  for (Op* op : others) {
    op->seconds *= *typical;
  }
}

void retime_convolutions(Program& program, OpProfiler& profiler) {
  for (Op& op : program.ops) {
    if (is_convolution(op) && program.device.is_cpu()) {
      op.seconds = std::min(op.seconds, profiler.profile(op).seconds);
    }
  }
}

}  // namespace refleet::detail
