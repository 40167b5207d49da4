#include "compile/schedule/plan_program.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "backend/memory_meter.h"
#include "compile/passes/tiling/tile_order.h"
#include "compile/schedule/clone_segments.h"
#include "compile/schedule/estimated_costs.h"
#include "compile/schedule/plan_problem.h"
#include "plan/fragmentation.h"
#include "plan/planner.h"
#include "plan/validator.h"

namespace refleet::detail {
namespace {

/// Refining an earlier plan gets about a quarter of a plain step's time.
constexpr double kRefiningMovesPerSecond = 80'000;
/// In plain steps. A variant that costs more leaves "min" too little time for recomputation.
constexpr double kSlowestVariant = 1.5;
/// "min" may double the time. It goes by estimates, so it doubles only this share of them.
constexpr double kTrustedShareOfEstimates = 0.85;
/// A value that stays whole is worth naming if it is this part of the peak.
constexpr plan::Bytes kPeakPerNamedByte = 8;
/// A device's allocator may reserve a tenth more than the budget, and this many bytes.
constexpr plan::Bytes kBudgetPerSpareByte = 10;
constexpr plan::Bytes kSpareBytes = 128 << 20;
/// As parts of a plan's peak: the memory set aside for fragmentation, and by how much each try
/// lowers a peak that fragments too much.
constexpr plan::Bytes kPeakPerGapByte = 12;
constexpr plan::Bytes kPeakPerLoweredByte = 24;
constexpr int kMostLowerings = 6;
/// A plan leaves up to this much of its budget to the constants, which its first step makes. More
/// would slow down every step for the sake of one.
constexpr std::int64_t kMostRoomForConstants = 128 << 10;

bool same_sizes(const plan::Graph& left, const plan::Graph& right) {
  return std::ranges::equal(left.values, right.values, {}, &plan::Value::bytes,
                            &plan::Value::bytes);
}

/// Starts the search from an earlier plan for a graph of the same structure, if there is one.
plan::SearchOptions search_options(const PlannedProgram& planned,
                                   std::span<const PlannedProgram* const> earlier,
                                   double plain_seconds) {
  plan::SearchOptions options;
  for (const PlannedProgram* other : earlier) {
    if (!plan::same_structure(other->graph, planned.graph)) {
      continue;
    }
    if (same_sizes(other->graph, planned.graph)) {
      return {.start = other->plan.schedule, .refining_moves = 0};
    }
    if (options.start.size() < other->plan.schedule.size() &&
        options.start.size() <= planned.graph.nodes.size()) {
      options.start = other->plan.schedule;
    }
  }
  options.refining_moves = static_cast<std::int64_t>(kRefiningMovesPerSecond * plain_seconds);
  return options;
}

double estimated_cost(const plan::Graph& graph, const Program& program) {
  return plan::validated(with_estimated_costs(graph, program), plan::given_order(graph)).cost;
}

void describe_peak(PlannedProgram& planned, const PlanProblem& problem,
                   const plan::Simulation& simulation) {
  const plan::NodeId node = planned.plan.schedule[simulation.peak_step];
  planned.peak_op = node + 1 == std::ssize(planned.graph.nodes) ? kNone : node;
  planned.temporary_bytes_at_peak = planned.graph.nodes[node].temporary;
  for (const plan::ValueId value : simulation.live_at_peak) {
    const plan::Bytes bytes = planned.graph.values[value].bytes;
    if (problem.value_of(value) == kNone) {
      planned.gradient_bytes_at_peak += bytes;
    } else if (bytes > 0) {
      planned.values_at_peak.push_back(problem.value_of(value));
    }
  }
}

/// Searches the variants of a program for the fastest plan that fits.
class VariantSearch {
 public:
  VariantSearch(const Program& captured, std::span<const at::Tensor> inputs,
                std::optional<std::int64_t> budget, const PassOptions& passes,
                std::span<const PlannedProgram* const> earlier, std::int64_t most_profiled_bytes)
      : inputs_(inputs),
        budget_(budget),
        options_{.weight_of_input = passes.weight_of_input, .reuses_buffers = passes.optimizes},
        earlier_(earlier),
        is_on_device_(!captured.device.is_cpu()),
        profiler_(passes.timing == Timing::kEstimated
                      ? OpProfiler::estimating(captured.device)
                      : OpProfiler(captured, inputs, budget.value_or(0), most_profiled_bytes,
                                   passes.timing == Timing::kCareful)),
        variants_(captured, passes, profiler_, budget) {
    const plan::Graph plain = PlanProblem(variants_.plain(), inputs, options_).graph();
    plain_seconds_ = plan::validated(plain, plan::given_order(plain)).cost;
    plain_estimate_ = estimated_cost(plain, variants_.plain());
    plan::Bytes lasting_bytes = 0;
    for (const plan::Value& value : plain.values) {
      lasting_bytes += value.pinned ? value.bytes : 0;
    }
    variants_.set_floor(lasting_bytes);
    for (std::size_t id = 0; id < captured.ops.size(); ++id) {
      plain_memory_.emplace_back(plain.nodes[id].cost, variants_.plain().ops[id].plain_bytes);
    }
  }

  PlannedProgram run() {
    PlannedProgram planned = budget_ ? fit_beside_constants(*budget_)
                                     : searched(finest(kSlowestVariant * plain_estimate_));
    if (is_on_device_ && budget_ != kUnlimitedBytes) {
      allow_for_fragmentation(planned);
    }
    return completed(std::move(planned));
  }

 private:
  PlannedProgram fit_beside_constants(std::int64_t budget) {
    const std::int64_t room = std::min(variants_.constant_bytes(), kMostRoomForConstants);
    if (budget != kUnlimitedBytes && budget > room) {
      PlannedProgram planned = fit(budget - room);
      if (planned.plan.peak <= budget - room || planned.plan.peak > budget) {
        budget_ = budget;
        return planned;
      }
    }
    return fit(budget);
  }

  PlannedProgram fit(std::int64_t budget) {
    budget_ = budget;
    std::optional<PlannedProgram> best = unplanned(Variants::kFastest, budget);
    if (best && best->plan.peak <= budget) {
      return searched(std::move(*best));
    }
    best.reset();
    const auto consider = [&](int variant) {
      std::optional<PlannedProgram> planned = unplanned(variant, budget);
      if (!planned || (best && planned->plan.cost >= best->plan.cost)) {
        return;
      }
      planned = searched(std::move(*planned), /*tries_last_resort=*/false);
      if (planned->plan.peak <= budget && (!best || planned->plan.cost < best->plan.cost)) {
        best = std::move(planned);
      }
    };
    if (variants_.may_tile()) {
      const int suited = variants_.suited_to(budget);
      consider(suited);
      // Each tile reads and writes whole weight gradients, and fusion makes a tile's values
      // smaller.
      if (is_on_device_ && suited - 1 > Variants::kCompact) {
        consider(suited - 1);
      }
      consider(Variants::kCompact);
      for (int variant = suited + 1; !best && variant < variants_.finest(); ++variant) {
        consider(variant);
      }
    }
    return best ? std::move(*best) : smallest(budget);
  }

  /// These variants do not depend on the budget, so the peak that a BudgetError names will fit.
  PlannedProgram smallest(std::int64_t budget) {
    PlannedProgram planned = searched(finest(std::numeric_limits<double>::infinity()));
    if (planned.plan.peak <= budget || !variants_.may_tile()) {
      return planned;
    }
    // Tiles can take more than they save, as with float32 sums of half-precision gradients.
    if (std::optional<PlannedProgram> whole = unplanned(Variants::kCompact, planned.plan.peak);
        whole && plan::lowest_peak(whole->graph) < planned.plan.peak &&
        !plan::same_structure(whole->graph, planned.graph)) {
      if (whole = searched(std::move(*whole)); whole->plan.peak < planned.plan.peak) {
        planned = std::move(*whole);
      }
    }
    if (planned.plan.peak > budget) {
      planned.whole_values = variants_.describe_whole_values(planned.plan.peak / kPeakPerNamedByte);
    }
    return planned;
  }

  /// The variant with its ops in their own order.
  std::optional<PlannedProgram> unplanned(int variant, std::int64_t most_bytes) {
    std::optional<Program> program = variants_.make(variant, most_bytes);
    if (!program) {
      return std::nullopt;
    }
    PlannedProgram planned{.program = std::move(*program), .plain_seconds = plain_seconds_};
    planned.graph = PlanProblem(planned.program, inputs_, options_).graph();
    planned.plan = plan::validated(planned.graph, plan::given_order(planned.graph));
    return planned;
  }

  PlannedProgram finest(double highest_estimate) {
    for (int variant = variants_.finest();; --variant) {
      std::optional<PlannedProgram> planned = unplanned(variant, kUnlimitedBytes);
      if (planned && (variant <= Variants::kCompact ||
                      estimated_cost(planned->graph, planned->program) <= highest_estimate)) {
        return std::move(*planned);
      }
    }
  }

  [[nodiscard]] PlannedProgram searched(PlannedProgram planned,
                                        bool tries_last_resort = true) const {
    plan::Schedule marked = clone_segments(planned.program);
    marked.push_back(static_cast<plan::NodeId>(planned.program.ops.size()));
    plan::SearchOptions options =
        search_options(planned, earlier_, budget_ ? plain_seconds_ : plain_estimate_);
    if (options.start.empty() && marked.size() > planned.graph.nodes.size()) {
      options = {.start = marked, .refining_moves = std::numeric_limits<std::int64_t>::max()};
    }
    options.tries_last_resort = tries_last_resort;
    options.low_memory_start = repeat_tiles(planned.program);
    options.low_memory_start.push_back(marked.back());
    if (budget_ == kUnlimitedBytes) {
      planned.plan = plan::validated(planned.graph, std::move(marked));
    } else if (budget_) {
      planned.plan = plan::fit_budget(planned.graph, *budget_, options);
    } else {
      // With measured times, the peak would differ from run to run.
      const plan::Graph estimated = with_estimated_costs(planned.graph, planned.program);
      planned.plan = plan::validated(
          planned.graph,
          plan::minimize_peak(estimated, kTrustedShareOfEstimates * plain_estimate_, options)
              .schedule);
    }
    return planned;
  }

  /// Asks for two segments: a single one would raise the peak in the allocator's statistics.
  void allow_for_fragmentation(PlannedProgram& planned) const {
    const plan::Bytes peak = planned.plan.peak;
    planned.segments = {peak / kPeakPerGapByte, peak};
    if (!budget_ || peak > *budget_) {
      return;
    }
    const auto fits_when_fragmented = [&](const plan::Plan& plan) {
      return plan::reserved_bytes(planned.graph, plan.schedule, planned.segments) <=
             *budget_ + (*budget_ / kBudgetPerSpareByte) + kSpareBytes;
    };
    plan::Plan lower = planned.plan;
    for (int tries = 1; !fits_when_fragmented(lower); ++tries) {
      const plan::Bytes limit = lower.peak - (peak / kPeakPerLoweredByte);
      lower = plan::fit_budget(planned.graph, limit,
                               {.start = lower.schedule, .tries_last_resort = false});
      if (tries > kMostLowerings || lower.peak > limit) {
        return;
      }
    }
    planned.plan = std::move(lower);
  }

  [[nodiscard]] PlannedProgram completed(PlannedProgram planned) const {
    const std::vector<int>& weights = options_.weight_of_input;
    planned.may_lack_gradient.assign(inputs_.size(), true);
    for (const Op& op : planned.program.ops) {
      if (!op.is_call() && (weights.empty() || weights[op.grad_input()] == kNone)) {
        planned.may_lack_gradient[op.grad_input()] = !inputs_[op.grad_input()].grad().defined();
      }
    }
    const PlanProblem problem(planned.program, inputs_, options_);
    const plan::Simulation simulation = plan::validate(planned.graph, planned.plan.schedule);
    planned.schedule = problem.to_schedule(planned.plan.schedule, simulation);
    describe_peak(planned, problem, simulation);
    planned.constant_bytes = variants_.constant_bytes();
    planned.fusion_notes = variants_.fusion_notes();
    planned.plain_memory = plain_memory_;
    for (std::size_t step = 0; const plan::NodeId node : planned.plan.schedule) {
      planned.memory.emplace_back(planned.graph.nodes[node].cost, simulation.bytes[step++]);
    }
    return planned;
  }

  std::span<const at::Tensor> inputs_;
  std::optional<std::int64_t> budget_;
  ProblemOptions options_;
  std::span<const PlannedProgram* const> earlier_;
  bool is_on_device_;
  OpProfiler profiler_;
  Variants variants_;
  double plain_seconds_ = 0;
  double plain_estimate_ = 0;
  MemoryOverTime plain_memory_;
};

}  // namespace

std::int64_t PlannedProgram::needed_bytes() const {
  return plan.peak + std::min(constant_bytes, kMostRoomForConstants);
}

bool PlannedProgram::suits(std::span<const at::Tensor> inputs) const {
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!may_lack_gradient[index] && !inputs[index].grad().defined()) {
      return false;
    }
  }
  return true;
}

PlannedProgram plan_program(const Program& captured, std::span<const at::Tensor> inputs,
                            std::optional<std::int64_t> budget, const PassOptions& passes,
                            std::span<const PlannedProgram* const> earlier) {
  PlannedProgram planned =
      VariantSearch(captured, inputs, budget, passes, earlier, kUnlimitedBytes).run();
  planned.source = {.captured = captured, .passes = passes};
  for (const at::Tensor& input : inputs) {
    planned.source.inputs.push_back(make_dataless_tensor(input.device(), TensorMeta::of(input)));
  }
  return planned;
}

plan::Plan plan_for_other_budget(const PlannedProgram& planned,
                                 std::optional<std::int64_t> budget) {
  const auto& [captured, inputs, passes] = planned.source;
  return VariantSearch(captured, inputs, budget, passes, {}, planned.plan.peak).run().plan;
}

}  // namespace refleet::detail
