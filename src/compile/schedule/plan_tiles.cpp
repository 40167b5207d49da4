#include "compile/schedule/plan_tiles.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/sizes.h"
#include "compile/passes/tiling/tile_order.h"
#include "compile/schedule/plan_problem.h"
#include "compile/schedule/variants.h"
#include "plan/validator.h"

namespace refleet::detail {
namespace {

/// A loss holds about this many large values of one tile at a time.
constexpr std::int64_t kLargeValuesPerTile = 4;
/// Finer tiles are slower, so they must lower the peak by this part of it.
constexpr std::int64_t kPeakPerSavedByte = 32;

TilePlan in_tile_order(Program program, std::span<const at::Tensor> inputs) {
  const PlanProblem problem(program, inputs, {});
  plan::Schedule order = repeat_tiles(program);
  order.push_back(static_cast<plan::NodeId>(program.ops.size()));
  const plan::Simulation simulation = plan::validate(problem.graph(), order);
  Schedule schedule = problem.to_schedule(order, simulation);
  return {.program = std::move(program),
          .schedule = std::move(schedule),
          .peak_bytes = simulation.peak};
}

}  // namespace

TilePlan plan_tiles(const Program& program, std::span<const at::Tensor> inputs,
                    std::int64_t output_bytes, std::int64_t tile_bytes) {
  tile_bytes = std::max<std::int64_t>(tile_bytes, 1);
  const PassOptions passes{.exact = false, .timing = Timing::kEstimated};
  OpProfiler profiler = OpProfiler::estimating(program.device);
  Variants variants(program, passes, profiler, tile_bytes);
  const auto fits = [&](const std::optional<TilePlan>& plan) {
    return plan && plan->peak_bytes <= output_bytes + tile_bytes;
  };
  std::optional<TilePlan> best;
  for (int variant = variants.suited_to(tile_bytes / kLargeValuesPerTile * kLargeValuesPerBudget);
       variant <= variants.finest() && !fits(best); ++variant) {
    if (std::optional<Program> tiled = variants.make(variant, kUnlimitedBytes)) {
      TilePlan plan = in_tile_order(std::move(*tiled), inputs);
      if (best && plan.peak_bytes > best->peak_bytes - (best->peak_bytes / kPeakPerSavedByte)) {
        break;
      }
      plan.is_tiled = true;
      best = std::move(plan);
    }
  }
  if (!fits(best)) {
    TilePlan whole =
        in_tile_order(variants.make(Variants::kFastest, kUnlimitedBytes).value(), inputs);
    if (!best || whole.peak_bytes <= best->peak_bytes) {
      best = std::move(whole);
    }
  }
  TilePlan plan = std::move(best).value();
  if (plan.peak_bytes > output_bytes + tile_bytes) {
    plan.whole_values = variants.describe_whole_values(tile_bytes);
  }
  return plan;
}

}  // namespace refleet::detail
