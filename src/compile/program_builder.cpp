#include "compile/program_builder.h"

#include <refleet/errors.h>

#include <algorithm>

#include "backend/memory_meter.h"
#include "base/sizes.h"
#include "compile/program_summary.h"
#include "report/plan_summary.h"

namespace refleet::detail {

CaptureOptions capture_options(const CompileOptions& options) {
  constexpr std::int64_t kSmallestInferredBytes = 64 << 10;
  // A budget such as "50%" has no size in bytes until the capture has ended.
  constexpr std::int64_t kLargeBytesOfRelativeBudgets = 4 << 20;
  const BudgetRule& rule = rule_of(options.memory_budget);
  if (rule.kind == BudgetRule::Kind::kNone) {
    return {.resident_bytes = kUnlimitedBytes};
  }
  // Only a program that may be tiled can do without its large values.
  if (options.exact || options.strategy.without_graph_optimization) {
    return {.resident_bytes = rule.bytes};
  }
  return {.resident_bytes = rule.bytes,
          .large_bytes = rule.kind == BudgetRule::Kind::kBytes
                             ? std::max(rule.bytes / kLargeValuesPerBudget, kSmallestInferredBytes)
                             : kLargeBytesOfRelativeBudgets};
}

std::shared_ptr<const PlannedProgram> build_program(
    Capture& capture, std::span<const at::Tensor> inputs, const CompileOptions& options,
    const ProgramTraining& training, std::span<const PlannedProgram* const> earlier) {
  const c10::Device device = capture.program.device;
  const std::optional<std::int64_t> budget =
      resolve_budget(rule_of(options.memory_budget), capture.plain_peak_bytes,
                     [&] { return available_memory(device); });
  const DistributedStrategy& strategy = options.strategy;
  const Timing affordable = earlier.empty() ? Timing::kCareful : Timing::kQuick;
  const PassOptions passes{
      .recompute = strategy.recompute ? strategy.recompute_configs : RecomputeConfigs(),
      .optimizes = !strategy.without_graph_optimization,
      .exact = options.exact,
      .timing = budget == kUnlimitedBytes ? Timing::kAsCaptured : affordable,
      .weight_of_input = training.weights_of(inputs)};
  // Passes run the ops that they make, to measure them.
  const auto meter = MemoryMeter::start(device, capture_options(options).resident_bytes);
  const auto planned = std::make_shared<PlannedProgram>(
      plan_program(capture.program, inputs, budget, passes, earlier));
  capture.peak_bytes = std::max(capture.peak_bytes, meter->peak());
  if (const std::int64_t peak = planned->plan.peak; budget && peak > *budget) {
    throw BudgetError(
        format("no plan fits the memory budget of {} ({} bytes). The smallest found needs "
               "{} ({} bytes), and the plain step {}. Raise the budget or shrink the batch.\n{}",
               format_bytes(*budget), *budget, format_bytes(peak), peak,
               format_bytes(capture.plain_peak_bytes), describe_peak(ProgramSummary(planned))),
        peak);
  }
  training.add_all_reduces(planned->schedule);
  planned->budget_bytes = budget == kUnlimitedBytes ? std::nullopt : budget;
  return planned;
}

}  // namespace refleet::detail
