#include "compile/schedule/plan_program.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/memory_meter.h"
#include "base/progress.h"
#include "compile/passes/tiling/tile_order.h"
#include "compile/schedule/clone_segments.h"
#include "compile/schedule/estimated_costs.h"
#include "compile/schedule/final_plan.h"
#include "compile/schedule/plan_problem.h"
#include "plan/overlap.h"
#include "plan/planner.h"
#include "plan/validator.h"

namespace refleet::detail {
namespace {

/// For each second of the plain step. An earlier schedule is refined for about a twentieth of that
/// time, or for a quarter where the plan is likely to serve many steps.
constexpr double kBriefRefiningMoves = 16'000;
constexpr double kLongRefiningMoves = 80'000;
/// An earlier schedule that fits is refined only if it leaves this share of the budget unused, and
/// its repeats take this share of the plain step's time.
constexpr double kWastedShareOfBudget = 0.06;
constexpr double kNotableShareOfTime = 0.02;
/// Where costs are recalled, this part of the budget is left for a temporary that none foresaw.
constexpr plan::Bytes kBudgetPerMarginByte = 256;
/// The fastest variant is tried up to this factor above a pressure at which it has fitted.
constexpr double kAmplePressureFactor = 1.1;
/// In plain steps. A variant that costs more leaves "min" too little time for recomputation.
constexpr double kSlowestVariant = 1.5;
/// "min" may double the time. It goes by estimates, so it doubles only this share of them.
constexpr double kTrustedShareOfEstimates = 0.85;
/// A value that stays whole is worth naming if it is this part of the peak.
constexpr plan::Bytes kPeakPerNamedByte = 8;
/// The search leaves this part of the budget to copies that are in flight.
constexpr plan::Bytes kBudgetPerCopyingByte = 8;
/// In a schedule that needs little memory, a weight is fetched again after this many steps.
constexpr std::size_t kLongestIdleSteps = 64;
/// A plan leaves up to this much of its budget to the constants, which its first step makes. More
/// would slow down every step for the sake of one.
constexpr std::int64_t kMostRoomForConstants = 128 << 10;

constexpr std::int64_t kSafelyMeasuredBytes = 4 << 20;

/// A variant, with a plan.
struct Candidate {
  int variant = Variants::kFastest;
  Program program;
  plan::Graph graph;
  plan::Plan plan;
};

double estimated_cost(const plan::Graph& graph, const Program& program) {
  return plan::validated(with_estimated_costs(graph, program), plan::given_order(graph)).cost;
}

void describe_peak(PlannedProgram& planned, const PlanProblem& problem, const plan::Graph& graph,
                   const plan::Simulation& simulation) {
  const auto is_op = [&](plan::NodeId node) { return node < std::ssize(planned.program.ops); };
  const auto rest = std::span(planned.plan.schedule).subspan(simulation.peak_step);
  // A peak at a fetch belongs to the op that follows.
  const auto place = std::ranges::find_if(
      rest, [&](plan::NodeId node) { return graph.nodes[node].copy == plan::Copy::kNone; });
  planned.peak_op = place != rest.end() && is_op(*place) ? *place : kNone;
  planned.temporary_bytes_at_peak = graph.nodes[rest.front()].temporary;
  for (const plan::ValueId value : simulation.live_at_peak) {
    const plan::Bytes bytes = graph.values[value].bytes;
    const ValueId own = problem.value_of(value);
    if (problem.is_staged(value) ||
        (own != kNone && planned.program.values[own].origin == Value::Origin::kInput)) {
      planned.fetched_bytes_at_peak += bytes;
    } else if (own == kNone) {
      planned.gradient_bytes_at_peak += bytes;
    } else if (bytes > 0) {
      planned.values_at_peak.push_back(own);
    }
  }
}

/// `ops` lacks the node that hands out the results.
plan::Schedule with_other_nodes(plan::Schedule ops, const Candidate& found) {
  ops.push_back(static_cast<plan::NodeId>(found.program.ops.size()));
  return plan::completed(found.graph, ops);
}

plan::Schedule low_memory_schedule(const Candidate& found) {
  return plan::with_fetches(found.graph, with_other_nodes(repeat_tiles(found.program), found),
                            [](const plan::Node& fetch, std::size_t previous, std::size_t step) {
                              return fetch.copy == plan::Copy::kResident &&
                                     step > previous + kLongestIdleSteps;
                            });
}

/// Offloads what forward leaves for the ops that the schedule repeats.
plan::Schedule with_offloaded_checkpoints(const plan::Graph& graph, const plan::Schedule& marked) {
  std::vector<bool> ran(graph.nodes.size());
  std::vector<bool> repeats;
  for (const plan::NodeId node : marked) {
    repeats.push_back(ran[node]);
    ran[node] = true;
  }
  const std::size_t first_repeat = std::ranges::find(repeats, true) - repeats.begin();
  return plan::with_fetches(
      graph, marked, [&](const plan::Node& fetch, std::size_t previous, std::size_t step) {
        return fetch.copy == plan::Copy::kOffloaded && previous < first_repeat && repeats[step];
      });
}

OpProfiler make_profiler(const Program& captured, std::span<const at::Tensor> inputs,
                         std::optional<std::int64_t> budget, Timing timing, PlanHistory* history,
                         std::int64_t most_bytes) {
  if (timing == Timing::kEstimated) {
    return OpProfiler::estimating(captured.device);
  }
  OpProfiler profiler(captured, inputs, budget.value_or(0), most_bytes, timing == Timing::kCareful);
  if (history != nullptr) {
    profiler.share(history->measurements, timing == Timing::kRecalled);
  }
  return profiler;
}

/// Searches the variants of a program for the fastest plan that fits.
class VariantSearch {
 public:
  VariantSearch(const Program& captured, std::span<const at::Tensor> inputs,
                std::optional<std::int64_t> budget, const PassOptions& passes, PlanHistory* history,
                std::int64_t most_profiled_bytes)
      : inputs_(inputs),
        budget_(budget),
        options_{.weight_of_input = passes.weight_of_input,
                 .turn_of_weight = passes.turn_of_weight,
                 .reuses_buffers = passes.optimizes,
                 .job = passes.job,
                 .offloading = passes.offloading},
        history_(history),
        is_thorough_(passes.is_thorough),
        recalls_(history != nullptr && passes.timing == Timing::kRecalled),
        is_on_device_(!captured.device.is_cpu()),
        captured_values_(captured.values.size()),
        profiler_(
            make_profiler(captured, inputs, budget, passes.timing, history, most_profiled_bytes)),
        variants_(captured, passes, profiler_, budget),
        choices_{.sizes = hash_of_sizes(captured)} {
    const plan::Graph plain =
        PlanProblem(variants_.plain(), inputs,
                    {.weight_of_input = passes.weight_of_input, .reuses_buffers = passes.optimizes})
            .graph();
    const plan::Plan in_order = plan::validated(plain, plan::given_order(plain));
    plain_seconds_ = in_order.cost;
    for (const WeightUpdate& update : passes.job.updates) {
      plain_seconds_ += passes.job.updates_in_backward ? update.seconds : 0;
    }
    plain_estimate_ = budget ? 0 : estimated_cost(plain, variants_.plain());
    choices_.searched_pressure = choices_.pressure =
        static_cast<double>(std::max<plan::Bytes>(in_order.peak, 1)) /
        static_cast<double>(std::max<plan::Bytes>(budget.value_or(1), 1));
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
    const std::optional<std::int64_t> budget = budget_;
    std::optional<Candidate> found = recalls_ ? adapted() : std::nullopt;
    const bool is_adapted = found.has_value();
    if (!found) {
      found = budget ? fit_beside_constants(*budget - margin())
                     : searched(finest(kSlowestVariant * plain_estimate_));
    }
    budget_ = budget;
    const bool is_strict = options_.offloading.reserved_limit != kUnlimitedBytes;
    FinalPlan final = finish_plan(
        found->graph, std::move(found->plan),
        {.budget = budget,
         .has_caching_allocator = is_on_device_,
         .reserved_limit = options_.offloading.reserved_limit,
         .refining_moves = recalls_ ? static_cast<std::int64_t>(kLongRefiningMoves * plain_seconds_)
                           : is_strict ? plan::move_count(found->graph) / 4
                                       : 0});
    found->plan = std::move(final.searched);
    if (history_ != nullptr && final.fits && found->plan.peak <= budget.value_or(kUnlimitedBytes)) {
      note_choices(*found);
    }
    if (final.overlapped) {
      found->graph = std::move(final.overlapped->graph);
      found->plan = std::move(final.overlapped->plan);
    }
    PlannedProgram planned = completed(std::move(*found));
    planned.segments = std::move(final.segments);
    planned.fits_allocator = final.fits;
    planned.waiting_seconds = final.overlapped ? final.overlapped->waiting_seconds : 0;
    planned.is_adapted = is_adapted;
    return planned;
  }

 private:
  [[nodiscard]] std::int64_t room_for_constants() const {
    return std::min(variants_.constant_bytes(), kMostRoomForConstants);
  }

  [[nodiscard]] std::int64_t margin() const {
    return recalls_ && budget_ && budget_ != kUnlimitedBytes ? *budget_ / kBudgetPerMarginByte : 0;
  }

  /// Follows the nearest earlier choices. Nothing if there are none, or if they do not fit.
  std::optional<Candidate> adapted() {
    const std::int64_t limit = budget_.value_or(0) - room_for_constants() - margin();
    if (budget_ &&
        choices_.pressure <= kAmplePressureFactor * std::max(history_->ample_pressure, 1.0)) {
      if (std::optional<Candidate> fastest = unplanned(Variants::kFastest, *budget_);
          fastest && fastest->plan.peak <= limit) {
        return searched(std::move(*fastest));
      }
    }
    const PlanChoices* earlier = history_->nearest(choices_.sizes, choices_.pressure);
    std::optional<Candidate> found =
        earlier == nullptr ? std::nullopt
                           : unplanned(earlier->variant, budget_.value_or(kUnlimitedBytes));
    if (!found) {
      return std::nullopt;
    }
    const plan::Plan in_order = std::move(found->plan);
    const plan::Graph& graph = found->graph;
    found->plan = plan::validated(
        graph, plan::transfer(graph, label_nodes(found->program, graph, captured_values_),
                              earlier->steps));
    const bool has_same_sizes = earlier->sizes == choices_.sizes;
    if (!budget_) {
      if (!has_same_sizes) {
        found->plan = smallest_plan(
            *found,
            {.start = found->plan.schedule,
             .refining_moves = static_cast<std::int64_t>(kLongRefiningMoves * plain_estimate_)});
      }
    } else if (in_order.peak <= limit) {
      found->plan = in_order;
    } else if (!has_same_sizes || earlier->pressure != choices_.pressure ||
               found->plan.peak > limit + margin()) {
      const bool copies = has_copies(graph, found->plan.schedule);
      found->plan =
          refitted(*found, in_order.cost, copies ? aim_for(graph, limit) : limit, has_same_sizes);
      if (found->plan.peak > limit) {
        return std::nullopt;
      }
    }
    choices_.searched_pressure = earlier->searched_pressure;
    choices_.is_searched = false;
    return found;
  }

  /// Refines the candidate's plan, if that is over the limit or clearly slow.
  [[nodiscard]] plan::Plan refitted(const Candidate& found, double unrepeated_seconds,
                                    std::int64_t limit, bool takes_long) const {
    const auto refined = [&](const plan::Plan& start, double moves_per_second) {
      return plan::refine(found.graph, start.schedule, limit,
                          std::min(static_cast<std::int64_t>(moves_per_second * plain_seconds_),
                                   plan::move_count(found.graph)));
    };
    const bool is_slow =
        static_cast<double>(limit - found.plan.peak) >
            kWastedShareOfBudget * static_cast<double>(limit) &&
        found.plan.cost - unrepeated_seconds > kNotableShareOfTime * plain_seconds_;
    plan::Plan plan = found.plan;
    if (plan.peak > limit || is_slow) {
      plan = refined(plan, takes_long ? kLongRefiningMoves : kBriefRefiningMoves);
    }
    return plan.peak > limit ? refined(plan, kLongRefiningMoves) : plan;
  }

  void note_choices(const Candidate& found) {
    const bool is_ample =
        budget_ && found.variant == Variants::kFastest &&
        (budget_ == kUnlimitedBytes || found.plan.schedule == plan::given_order(found.graph));
    if (is_ample) {
      history_->ample_pressure = std::max(history_->ample_pressure, choices_.pressure);
      return;
    }
    const std::vector<plan::Label> labels =
        label_nodes(found.program, found.graph, captured_values_);
    choices_.variant = found.variant;
    for (const plan::NodeId node : found.plan.schedule) {
      choices_.steps.push_back(labels[node]);
    }
    history_->add(std::move(choices_));
  }

  Candidate fit_beside_constants(std::int64_t budget) {
    const std::int64_t room = room_for_constants();
    if (budget != kUnlimitedBytes && budget > room) {
      Candidate found = fit(budget - room);
      if (found.plan.peak <= budget - room || found.plan.peak > budget) {
        return found;
      }
    }
    return fit(budget);
  }

  Candidate fit(std::int64_t budget) {
    budget_ = budget;
    std::optional<Candidate> best = unplanned(Variants::kFastest, budget);
    if (best && best->plan.peak <= budget) {
      return searched(std::move(*best));
    }
    best.reset();
    const auto consider = [&](int variant) {
      std::optional<Candidate> found = unplanned(variant, budget);
      if (!found || (best && found->plan.cost >= best->plan.cost)) {
        return;
      }
      found = searched(std::move(*found), /*tries_last_resort=*/false);
      if (found->plan.peak <= budget && (!best || found->plan.cost < best->plan.cost)) {
        best = std::move(found);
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
      for (int variant = suited + 1; is_thorough_ && !best && variant < variants_.finest();
           ++variant) {
        consider(variant);
      }
    }
    if (!best && !is_thorough_) {
      Candidate compact = finest(0);
      return variants_.may_tile() ? std::move(compact) : searched(std::move(compact), false);
    }
    return best ? std::move(*best) : smallest(budget);
  }

  /// These variants do not depend on the budget, so the peak that a BudgetError names will fit.
  Candidate smallest(std::int64_t budget) {
    Candidate found = searched(finest(std::numeric_limits<double>::infinity()));
    if (found.plan.peak <= budget || !variants_.may_tile()) {
      return found;
    }
    // Tiles can take more than they save, as with float32 sums of half-precision gradients.
    if (std::optional<Candidate> whole = unplanned(Variants::kCompact, found.plan.peak);
        whole && plan::lowest_peak(whole->graph) < found.plan.peak &&
        !plan::same_structure(whole->graph, found.graph)) {
      if (whole = searched(std::move(*whole)); whole->plan.peak < found.plan.peak) {
        found = std::move(*whole);
      }
    }
    if (found.plan.peak > budget) {
      whole_values_ = variants_.describe_whole_values(found.plan.peak / kPeakPerNamedByte);
    }
    return found;
  }

  /// The variant with its ops in their own order.
  std::optional<Candidate> unplanned(int variant, std::int64_t most_bytes) {
    ProgressLine::set_stage(variant > Variants::kCompact ? "tiling the step's ops"
                                                         : "rewriting the step's ops");
    std::optional<Program> program = variants_.make(variant, most_bytes);
    if (!program) {
      return std::nullopt;
    }
    Candidate found{.variant = variant, .program = std::move(*program)};
    found.graph = PlanProblem(found.program, inputs_, options_).graph();
    found.plan = plan::validated(found.graph, plan::given_order(found.graph));
    return found;
  }

  Candidate finest(double highest_estimate) {
    for (int variant = highest_estimate > 0 ? variants_.finest() : Variants::kCompact;; --variant) {
      std::optional<Candidate> found = unplanned(variant, kUnlimitedBytes);
      if (found && (variant <= Variants::kCompact ||
                    estimated_cost(found->graph, found->program) <= highest_estimate)) {
        return std::move(*found);
      }
    }
  }

  /// What a search for a plan with copies should stay within.
  static plan::Bytes aim_for(const plan::Graph& graph, plan::Bytes budget) {
    const bool may_copy =
        graph.link.hidden_seconds > 0 && plan::computing_nodes(graph) < std::ssize(graph.nodes);
    return may_copy ? std::min(std::max(budget - (budget / kBudgetPerCopyingByte),
                                        plan::lowest_peak(graph)),
                               budget)
                    : budget;
  }

  [[nodiscard]] static plan::Plan fitted(const Candidate& found, plan::Bytes budget,
                                         const plan::SearchOptions& options) {
    const plan::Graph& graph = found.graph;
    const plan::Bytes aim = aim_for(graph, budget);
    if (aim == budget || found.plan.peak <= budget) {
      return plan::fit_budget(graph, budget, options);
    }
    plan::SearchOptions first = options;
    first.tries_last_resort = false;
    plan::Plan plan = plan::fit_budget(graph, aim, first);
    if (plan.peak > budget && options.tries_last_resort) {
      return plan::fit_budget(graph, budget, options);
    }
    if (plan.peak > budget || has_copies(graph, plan.schedule)) {
      return plan;
    }
    plan::Graph without_copies = graph;
    without_copies.link.host_bytes = 0;
    return plan::refine(without_copies, plan.schedule, budget, plan::move_count(graph) / 4);
  }

  [[nodiscard]] Candidate searched(Candidate found, bool tries_last_resort = true) const {
    ProgressLine::set_stage(format("searching for a plan of {} ops", found.program.ops.size()));
    const plan::Schedule cloned = clone_segments(found.program);
    plan::Schedule marked = with_other_nodes(cloned, found);
    plan::SearchOptions options{.tries_last_resort = tries_last_resort};
    if (cloned.size() > found.program.ops.size()) {
      marked = with_offloaded_checkpoints(found.graph, marked);
      options.start = marked;
      options.refining_moves = std::numeric_limits<std::int64_t>::max();
    }
    if (budget_ == kUnlimitedBytes) {
      found.plan = plan::validated(found.graph, std::move(marked));
    } else if (budget_) {
      options.low_memory_start = low_memory_schedule(found);
      found.plan = fitted(found, *budget_, options);
    } else {
      found.plan = smallest_plan(found, std::move(options));
    }
    return found;
  }

  /// Goes by estimates. With measured times, the peak would differ from run to run.
  [[nodiscard]] plan::Plan smallest_plan(const Candidate& found,
                                         plan::SearchOptions options) const {
    options.low_memory_start = low_memory_schedule(found);
    const plan::Graph estimated = with_estimated_costs(found.graph, found.program);
    return plan::validated(
        found.graph,
        plan::minimize_peak(estimated, kTrustedShareOfEstimates * plain_estimate_, options)
            .schedule);
  }

  [[nodiscard]] PlannedProgram completed(Candidate found) const {
    PlannedProgram planned{.program = std::move(found.program),
                           .plan = std::move(found.plan),
                           .plain_seconds = plain_seconds_,
                           .constant_bytes = variants_.constant_bytes(),
                           .fusion_notes = variants_.fusion_notes(),
                           .whole_values = whole_values_,
                           .plain_memory = plain_memory_};
    planned.program.ops.shrink_to_fit();
    const PlanProblem problem(planned.program, inputs_, options_);
    const plan::Simulation simulation = plan::validate(found.graph, planned.plan.schedule);
    planned.schedule = problem.to_schedule(found.graph, planned.plan.schedule, simulation);
    planned.offloaded_bytes = simulation.offloaded_bytes;
    planned.copied_bytes = simulation.copied_bytes;
    planned.may_lack_gradient.assign(inputs_.size(), true);
    for (const Instruction& instruction : planned.schedule) {
      if (const int input =
              instruction.transfer ? kNone : planned.program.ops[instruction.op].grad_input();
          input != kNone && instruction.weight == kNone && !options_.job.has_gradients) {
        planned.may_lack_gradient[input] = !inputs_[input].grad().defined();
      }
    }
    describe_peak(planned, problem, found.graph, simulation);
    for (const plan::Node& node : found.graph.nodes) {
      planned.op_seconds.push_back(node.cost);
    }
    for (std::size_t step = 0; const plan::NodeId node : planned.plan.schedule) {
      planned.memory.emplace_back(planned.op_seconds[node], simulation.bytes[step++]);
    }
    return planned;
  }

  std::span<const at::Tensor> inputs_;
  std::optional<std::int64_t> budget_;
  ProblemOptions options_;
  PlanHistory* history_;
  bool is_thorough_;
  bool recalls_;
  bool is_on_device_;
  std::size_t captured_values_;
  OpProfiler profiler_;
  Variants variants_;
  /// This plan's, as far as they are known.
  PlanChoices choices_;
  double plain_seconds_ = 0;
  double plain_estimate_ = 0;
  MemoryOverTime plain_memory_;
  std::string whole_values_;
};

}  // namespace

std::int64_t PlannedProgram::needed_bytes() const {
  return plan.peak + std::min(constant_bytes, kMostRoomForConstants);
}

double PlannedProgram::pressure_overhead() const {
  const auto once = std::span(op_seconds).first(program.ops.size());
  return (plan.cost / std::min(std::reduce(once.begin(), once.end()), plain_seconds)) - 1;
}

std::int64_t PlannedProgram::recomputed_ops() const {
  return std::ssize(schedule) - std::ranges::count(schedule, kNone, &Instruction::op) -
         std::ssize(program.ops);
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
                            const std::shared_ptr<PlanHistory>& history) {
  // Under a strict limit, an op that is too large for any plan must not even be measured.
  const std::int64_t most_bytes = passes.job.is_on_host.empty()
                                      ? kUnlimitedBytes
                                      : std::max(budget.value_or(0), kSafelyMeasuredBytes);
  PlannedProgram planned =
      VariantSearch(captured, inputs, budget, passes, history.get(), most_bytes).run();
  planned.history = history;
  planned.source = {.passes = passes};
  for (const at::Tensor& input : inputs) {
    planned.source.inputs.push_back(make_dataless_tensor(input.device(), TensorMeta::of(input)));
  }
  return planned;
}

plan::Plan plan_for_other_budget(const Program& captured, const PlannedProgram& planned,
                                 std::optional<std::int64_t> budget) {
  const auto& [inputs, passes] = planned.source;
  return VariantSearch(captured, inputs, budget, passes, nullptr, planned.plan.peak).run().plan;
}

}  // namespace refleet::detail
