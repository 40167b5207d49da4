#include "compile/program_builder.h"

#include <c10/util/ScopeExit.h>
#include <refleet/errors.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <set>
#include <string>
#include <utility>

#include "backend/memory_meter.h"
#include "backend/offload/async_copy.h"
#include "backend/offload/pinned_pool.h"
#include "base/hasher.h"
#include "base/interruption.h"
#include "base/progress.h"
#include "base/sizes.h"
#include "compile/execute/executor.h"
#include "compile/plan_files.h"
#include "compile/program_summary.h"
#include "report/plan_summary.h"
#include "train/memory/job_memory.h"

namespace refleet::detail {
namespace {

InferenceRule inference_rule(const CompileOptions& options, c10::Device device) {
  constexpr std::int64_t kSmallestInferredBytes = 64 << 10;
  // These stand in for a budget that has no size in bytes until the capture has ended.
  constexpr std::int64_t kLargeBytesOfRelativeBudgets = 4 << 20;
  constexpr double kPercentForSmallest = 25;
  const BudgetRule& budget = rule_of(options.memory_budget);
  if (budget.kind == BudgetRule::Kind::kNone) {
    return {};
  }
  InferenceRule rule{.small_bytes = kSmallestInferredBytes,
                     .is_exact = options.exact || options.strategy.without_graph_optimization,
                     .needs_temporaries = budget.kind == BudgetRule::Kind::kPercent};
  if (budget.kind == BudgetRule::Kind::kBytes || budget.kind == BudgetRule::Kind::kAuto) {
    rule.budget_bytes =
        resolve_budget(budget, 0, [&] { return available_memory(device); }).value_or(0);
    rule.large_bytes = rule.budget_bytes / kLargeValuesPerBudget;
  } else {
    rule.budget_bytes = kLargeValuesPerBudget * kSmallestInferredBytes;
    rule.budget_percent =
        budget.kind == BudgetRule::Kind::kPercent ? budget.percent : kPercentForSmallest;
    rule.large_bytes = kLargeBytesOfRelativeBudgets;
  }
  // Only a program that may be tiled can do without its large values.
  if (rule.is_exact) {
    rule.large_bytes = kUnlimitedBytes;
  }
  return rule;
}

std::optional<std::vector<at::Tensor>> evaluate_part(const Program& program,
                                                     std::span<const at::Tensor> inputs,
                                                     std::int64_t budget,
                                                     const CompileOptions& options) {
  const PassOptions passes{.optimizes = !options.strategy.without_graph_optimization,
                           .exact = options.exact,
                           .timing = Timing::kAsCaptured};
  const auto meter = MemoryMeter::start(program.device, budget);
  const PlannedProgram planned = plan_program(program, inputs, budget, passes, {});
  // A program holds interruptions back as it ends, but here the step goes on.
  const auto restore = c10::make_scope_exit(
      [was_holding = holds_interruptions()] { hold_interruptions(was_holding); });
  auto outcome = execute(planned.program, planned.schedule, inputs, {}, *meter);
  auto* outputs = std::get_if<std::vector<at::Tensor>>(&outcome);
  return outputs == nullptr ? std::nullopt : std::optional(std::move(*outputs));
}

/// For `enable_offload`. A file is taken to be as fast as a common disk.
Offloading offloading_on_request(const CompileOptions& options, c10::Device device,
                                 std::optional<std::int64_t> budget) {
  constexpr double kFileSecondsPerByte = 1e-9;
  if (!supports(device, Feature::kHostStorages)) {
    return {.seconds_per_byte = kFileSecondsPerByte, .host_bytes = plan::kMaxTotalBytes};
  }
  const std::int64_t limit = resolve_host_limit(options.host_memory_limit);
  set_pinned_limit(limit);
  return {
      .seconds_per_byte = link_seconds_per_byte(device, budget.value_or(0)),
      .host_bytes = std::max<std::int64_t>(usable_pinned_bytes(limit) - used_pinned_bytes(), 0)};
}

/// Sentences on what the passes that are turned off would give, found by planning with them.
std::string advice_on_passes(const PlannedProgram& failed, const Program& captured,
                             std::span<const at::Tensor> inputs, std::int64_t budget) {
  PassOptions passes = failed.source.passes;
  if (!passes.optimizes) {
    return " The passes that save memory are turned off by without_graph_optimization.";
  }
  if (!passes.exact) {
    return failed.whole_values;
  }
  passes.exact = false;
  passes.timing = Timing::kAsCaptured;
  const PlannedProgram inexact = plan_program(captured, inputs, budget, passes, {});
  if (inexact.plan.peak <= budget) {
    return " With exact=False, which lets rounding differ, a plan fits this budget.";
  }
  if (inexact.plan.peak < failed.plan.peak) {
    return format(" With exact=False, which lets rounding differ, it needs {}.{}",
                  in_bytes(inexact.needed_bytes()), inexact.whole_values);
  }
  return inexact.whole_values.empty() ? "" : " Tiling cannot help." + inexact.whole_values;
}

/// A program writes into copies of its inputs, so that a failed guard changes nothing.
bool needs_more_than_plain_for_copies(const PlannedProgram& planned, std::int64_t plain_bytes) {
  std::set<ValueId> written;
  std::int64_t bytes = 0;
  for (const Input& input : planned.program.inputs) {
    if (input.final_value != input.value && written.insert(input.value).second) {
      bytes += planned.program.counted_bytes(input.value);
    }
  }
  return planned.plan.peak > plain_bytes && planned.plan.peak - bytes <= plain_bytes;
}

/// Throws a CaptureError if only the plain step fits and the step may fall back to it.
[[noreturn]] void throw_for_no_plan(const std::shared_ptr<const PlannedProgram>& failed,
                                    std::span<const at::Tensor> inputs, std::int64_t budget,
                                    const Capture& capture, bool may_fall_back) {
  const std::int64_t plain_bytes = capture.plain_peak_bytes;
  const bool plain_is_smaller = needs_more_than_plain_for_copies(*failed, plain_bytes);
  const bool offers_plain = plain_is_smaller && may_fall_back;
  if (offers_plain && plain_bytes <= budget) {
    throw CaptureError(format(
        "a program keeps copies of what the step writes, and so needs {}, where the plain "
        "step fits the budget of {}. Trying took {}.",
        format_bytes(failed->plan.peak), format_bytes(budget), format_bytes(capture.peak_bytes)));
  }
  const std::int64_t smallest = offers_plain ? plain_bytes : failed->needed_bytes();
  std::string way_out = "You can raise the budget or shrink the batch.";
  if (offers_plain) {
    way_out = format(
        "A program keeps copies of what the step writes, so with a budget of {} the step runs "
        "uncompiled. You can also shrink the batch.",
        in_bytes(plain_bytes));
  } else if (plain_is_smaller) {
    way_out =
        "A program keeps copies of what the step writes, so this step takes least without compile, "
        "as fallback=True would run it. You can also shrink the batch.";
  }
  throw BudgetError(
      format("no plan fits the memory budget of {}. The smallest found needs {}, and the plain "
             "step {}.{} {}\n{}",
             in_bytes(budget), in_bytes(failed->needed_bytes()), format_bytes(plain_bytes),
             advice_on_passes(*failed, capture.program, inputs, budget), way_out,
             describe_peak(ProgramSummary(failed, {}))),
      smallest);
}

std::uint64_t hash_of_settings(c10::Device device) {
  Hasher hasher;
  hasher.add(c10::DeviceTypeName(device.type()));
  for (const int setting : current_kernel_settings(device.type())) {
    hasher.add(setting);
  }
  return hasher.value();
}

/// Another budget gets a search of its own. "min" must give each shape the plan that a first start
/// would, and "auto" comes out a little different at each start.
std::uint64_t key_on_disk(const PlanHistory& history, const Program& captured,
                          const BudgetRule& rule, std::optional<std::int64_t> budget) {
  constexpr double kAutoBudgetsPerDoubling = 4;
  Hasher hasher;
  hasher.add(history.ops, history.settings, static_cast<int>(rule.kind), rule.bytes,
             format("{}", rule.percent));
  if (!budget) {
    hasher.add(hash_of_sizes(captured));
  } else if (rule.kind == BudgetRule::Kind::kAuto) {
    hasher.add(std::lround(kAutoBudgetsPerDoubling * std::log2(*budget + 1)));
  }
  return hasher.value();
}

struct FoundHistory {
  enum class Place : std::uint8_t { kNowhere, kEarlierPlan, kDisk };

  std::shared_ptr<PlanHistory> history;
  Place place = Place::kNowhere;
};

/// A history for new ops starts with what the step's other programs have measured.
FoundHistory find_history(const Program& captured, const PassOptions& passes,
                          const BudgetRule& rule, std::optional<std::int64_t> budget,
                          std::span<const PlannedProgram* const> earlier) {
  const auto fresh = std::make_shared<PlanHistory>(PlanHistory{
      .ops = hash_of_ops(captured, passes), .settings = hash_of_settings(captured.device)});
  const PlanHistory* other_ops = nullptr;
  for (const PlannedProgram* planned : earlier) {
    if (planned->history && planned->history->settings == fresh->settings) {
      if (planned->history->ops == fresh->ops) {
        return {.history = planned->history, .place = FoundHistory::Place::kEarlierPlan};
      }
      other_ops = other_ops == nullptr ? planned->history.get() : other_ops;
    }
  }
  if (std::optional<PlanHistory> stored =
          budget == kUnlimitedBytes
              ? std::nullopt
              : load_plan_history(key_on_disk(*fresh, captured, rule, budget), captured.device)) {
    stored->ops = fresh->ops;
    stored->settings = fresh->settings;
    *fresh = std::move(*stored);
    return {.history = fresh, .place = FoundHistory::Place::kDisk};
  }
  if (other_ops != nullptr) {
    fresh->measurements = other_ops->measurements;
  }
  return {.history = fresh};
}

PlannedProgram plan_with_history(const Program& captured, std::span<const at::Tensor> inputs,
                                 std::optional<std::int64_t> budget, PassOptions passes,
                                 const std::shared_ptr<PlanHistory>& history) {
  const bool recalls = !history->measurements.by_kind.empty();
  const ProgressLine progress("timing the step's ops",
                              /*is_long=*/!recalls && budget != kUnlimitedBytes);
  if (recalls) {
    passes.timing = Timing::kRecalled;
    PlannedProgram planned = plan_program(captured, inputs, budget, passes, history);
    if (!passes.is_thorough ||
        (planned.plan.peak <= budget.value_or(kUnlimitedBytes) && planned.fits_allocator)) {
      return planned;
    }
  }
  // Recalled temporaries are upper bounds, so only measuring can show that no plan fits.
  passes.timing = budget == kUnlimitedBytes ? Timing::kAsCaptured
                  : recalls                 ? Timing::kQuick
                                            : Timing::kCareful;
  return plan_program(captured, inputs, budget, passes, history);
}

void log_plan(const PlannedProgram& planned, const Capture& capture,
              std::optional<std::int64_t> budget, FoundHistory::Place place, double seconds) {
  const bool is_routine = planned.is_adapted && place == FoundHistory::Place::kEarlierPlan;
  const std::vector<Op>& ops = planned.program.ops;
  const auto tiles =
      std::ranges::count_if(ops, [](const Op& op) { return op.source.tile.group != kNone; });
  write_log(
      is_routine ? LogLevel::kDebug : LogLevel::kInfo,
      format("{} in {:.2f} s: {} ops, {} on tiles, {} recomputed; peak {}{}, plain step {}; "
             "predicted time {:.2f} of the plain step's",
             is_routine                                                  ? "adapted an earlier plan"
             : planned.is_adapted && place == FoundHistory::Place::kDisk ? "loaded a cached plan"
                                                                         : "planned a step",
             seconds, ops.size(), tiles, planned.recomputed_ops(), format_bytes(planned.plan.peak),
             budget && budget != kUnlimitedBytes ? ", budget " + format_bytes(*budget) : "",
             format_bytes(capture.plain_peak_bytes), 1 + planned.overhead()));
}

}  // namespace

std::int64_t resident_bytes_for(const CompileOptions& options) {
  const BudgetRule& rule = rule_of(options.memory_budget);
  return rule.kind == BudgetRule::Kind::kNone ? kUnlimitedBytes : rule.bytes;
}

CaptureOptions capture_options(const CompileOptions& options, c10::Device device) {
  return {.resident_bytes = resident_bytes_for(options),
          .inference = inference_rule(options, device),
          .evaluate = [&options](const Program& program, std::span<const at::Tensor> inputs,
                                 std::int64_t budget) {
            return evaluate_part(program, inputs, budget, options);
          }};
}

std::optional<std::uint64_t> key_of_job(const CompileOptions& options, const StepCall& call,
                                        const std::string& settings) {
  const BudgetRule& rule = rule_of(options.memory_budget);
  if (rule.kind != BudgetRule::Kind::kBytes && rule.kind != BudgetRule::Kind::kAuto) {
    return std::nullopt;
  }
  Hasher hasher;
  hasher.add(settings, static_cast<int>(rule.kind), rule.bytes, options.exact);
  for (const at::Tensor& tensor : call.state) {
    hasher.add(tensor.numel(), static_cast<int>(tensor.scalar_type()), tensor.requires_grad());
  }
  return hasher.value();
}

std::shared_ptr<const PlannedProgram> build_program(
    Capture& capture, std::span<const at::Tensor> inputs, std::optional<std::int64_t> budget,
    const CompileOptions& options, const ProgramTraining& training,
    std::span<const PlannedProgram* const> earlier, const BuildOptions& build) {
  const DistributedStrategy& strategy = options.strategy;
  const auto start = std::chrono::steady_clock::now();
  PassOptions passes{
      .recompute = strategy.recompute ? strategy.recompute_configs : RecomputeConfigs(),
      .optimizes = !strategy.without_graph_optimization,
      .exact = options.exact,
      .is_thorough = build.is_last_try,
      .weight_of_input = training.weights_of(inputs, build.job.updates_in_backward),
      .turn_of_weight = training.turns(),
      .job = build.job,
      .offloading = build.offloading};
  if (passes.recompute.enable_offload && passes.offloading.seconds_per_byte == 0) {
    passes.offloading = offloading_on_request(options, capture.program.device, budget);
  }
  const BudgetRule& rule = rule_of(options.memory_budget);
  const auto [history, place] = find_history(capture.program, passes, rule, budget, earlier);
  const std::size_t choices_before = history->choices.size();
  // Passes run the ops that they make, to measure them.
  const auto meter = MemoryMeter::start(capture.program.device, resident_bytes_for(options));
  const auto planned = std::make_shared<PlannedProgram>(
      plan_with_history(capture.program, inputs, budget, passes, history));
  // The meter has seen the constants that passes folded, but not those from the capture.
  const std::int64_t unseen = std::max<std::int64_t>(planned->constant_bytes - meter->live(), 0);
  capture.peak_bytes = std::max(capture.peak_bytes, unseen + meter->peak());
  if (budget && !planned->fits_allocator) {
    throw BudgetError(
        format("a plan fits {}, but the gaps between its blocks do not. Shrink the batch.\n{}",
               format_bytes(*budget), describe_peak(ProgramSummary(planned, {}))),
        *budget + (*budget / 4));
  }
  if (budget && planned->plan.peak > *budget) {
    if (!build.is_last_try) {
      throw BudgetError("", planned->needed_bytes());
    }
    throw_for_no_plan(planned, inputs, *budget, capture, options.fallback);
  }
  training.add_all_reduces(planned->schedule);
  const bool is_new = place == FoundHistory::Place::kNowhere;
  if (budget ? budget != kUnlimitedBytes &&
                   (is_new || !planned->is_adapted || history->choices.size() > choices_before)
             : is_new) {
    store_plan_history(*history, key_on_disk(*history, capture.program, rule, budget),
                       capture.program.device);
  }
  log_plan(*planned, capture, budget, place,
           std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return planned;
}

}  // namespace refleet::detail
