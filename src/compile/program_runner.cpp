#include "compile/program_runner.h"

#include <ATen/SavedTensorHooks.h>
#include <refleet/errors.h>

#include <algorithm>
#include <functional>
#include <stdexcept>

#include "backend/backend.h"
#include "backend/memory_meter.h"
#include "base/format.h"
#include "base/refusal.h"
#include "base/sizes.h"
#include "compile/binding.h"
#include "compile/program_summary.h"
#include "compile/schedule/all_reduces.h"
#include "ir/comparison.h"
#include "ir/printer.h"
#include "report/report_text.h"

namespace refleet::detail {
namespace {

using Invocation = ProgramRunner::Invocation;

/// Guards have not settled if this many outcomes are new within so many steps of one key.
constexpr std::size_t kMostSurprises = 6;
constexpr std::int64_t kSurpriseWindow = 32;
constexpr int kCapturesInARowToWarnAt = 16;
constexpr std::int64_t kSmallestSketchedBytes = 64 << 10;
constexpr std::int64_t kSketchedBytesOfRelativeBudgets = 4 << 20;

[[noreturn]] void refuse_unsettled(const std::string& guard) {
  throw Refusal(
      format("its guards do not settle: {} keeps showing new values or shapes, and each "
             "needs a program of its own",
             guard),
      "If the value only feeds a log line, return the tensor from the loss function and call "
      "item() outside. If it steers the code (layer drop, routing to experts, boolean indexing), "
      "use masks or torch.where")
      .at({});
}

void note_surprise(CacheEntry& entry, const std::string& guard) {
  std::erase_if(entry.surprises,
                [&](std::int64_t step) { return step <= entry.steps - kSurpriseWindow; });
  if (entry.surprises.size() + 1 >= kMostSurprises) {
    refuse_unsettled(guard);
  }
  entry.surprises.push_back(entry.steps);
}

/// C++ modules can swap a member tensor without telling anyone, but the old one then loses a
/// holder.
std::vector<std::size_t> count_holders(const Invocation& call,
                                       const std::vector<at::Tensor>& inputs) {
  std::vector<std::size_t> holders(inputs.size());
  for (std::size_t index = 0; index < inputs.size() && !call.described.sees_rebinding; ++index) {
    holders[index] = inputs[index].use_count();
  }
  for (const int argument : call.inputs.arguments) {
    holders[argument] = 0;
  }
  return holders;
}

bool has_gradients(const Invocation& call) {
  return std::ranges::any_of(call.inputs.tensors, [](const at::Tensor& tensor) {
    return tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined();
  });
}

std::string describe_fusion(const FusionNotes& notes) {
  std::string text;
  for (const std::string& failure : notes.failures) {
    text += format("Runs on ATen's ops, because {}.\n", failure);
  }
  if (!notes.inexact_ops.empty()) {
    text += format("Not fused, because our kernels would round otherwise: {}.\n",
                   c10::Join(", ", notes.inexact_ops));
  }
  return text;
}

}  // namespace

Returned ProgramRunner::run(const StepCall& described, StepFunction& function) {
  const Invocation call = begin(described, function);
  CachedProgram* program = latest_valid(call);
  bool captured = false;
  // Guards that differ between runs on the same data could otherwise send us round for ever.
  for (std::size_t tries = 0;; ++tries) {
    if (program == nullptr || is_due_for_check(call, *program) || tries > ProgramCache::kCapacity) {
      program = &capture_and_match(call, program);
      captured = true;
    }
    auto outcome = attempt(call, *program, captured);
    if (auto* returned = std::get_if<Returned>(&outcome)) {
      ++call.entry->steps;
      note_step(call, *program, captured);
      return std::move(*returned);
    }
    const GuardMiss& miss = std::get<GuardMiss>(outcome);
    if (captured) {
      refuse_unsettled(latest().second.program.ops[miss.op].label());
    }
    program = cache_.expecting(*call.entry, miss.outcomes);
  }
}

void ProgramRunner::prepare(const StepCall& described, StepFunction& function) {
  const Invocation call = begin(described, function);
  CachedProgram* program = latest_valid(call);
  make_ready(call, program != nullptr ? *program : capture_and_match(call, nullptr));
}

Report ProgramRunner::report() const {
  const auto [cached, planned] = latest();
  const auto summary = std::make_shared<ProgramSummary>(cached.planned);
  return {.budget_bytes = cached.budget_bytes,
          .peak_bytes = planned.plan.peak,
          .plain_peak_bytes = cached.capture.plain_peak_bytes,
          .capture_peak_bytes = cached.capture.peak_bytes,
          .measured_peak_bytes = cached.measured_peak_bytes,
          .recomputed_ops = std::ssize(planned.schedule) - std::ssize(planned.program.ops),
          .predicted_overhead = planned.overhead(),
          .details = describe_recomputation(*summary) + describe_peak(*summary) +
                     describe_fusion(planned.fusion_notes),
          .plan = summary};
}

std::string ProgramRunner::listing() const {
  const PlannedProgram& planned = latest().second;
  return print_program(planned.program, planned.schedule);
}

std::pair<const CachedProgram&, const PlannedProgram&> ProgramRunner::latest() const {
  const CachedProgram* cached = cache_.latest();
  if (cached == nullptr || !cached->planned) {
    throw std::runtime_error("the step has no program yet; call it, or its prepare(), first");
  }
  return {*cached, *cached->planned};
}

ProgramRunner::Invocation ProgramRunner::begin(const StepCall& described,
                                               StepFunction& function) const {
  if (at::SavedTensorDefaultHooks::get_hooks()) {
    throw Refusal("it is called under saved-tensor hooks, which a program would not run",
                  "Move the hooks into the loss function")
        .at({});
  }
  CallInputs inputs(described);
  auto entry = cache_.entry(format("{} {}{}{}", described.key.size(), described.key,
                                   describe_settings(inputs.device.type()), inputs.describe()));
  return {.described = described,
          .function = function,
          .inputs = std::move(inputs),
          .entry = std::move(entry)};
}

CachedProgram* ProgramRunner::latest_valid(const Invocation& call) {
  CachedProgram* found = nullptr;
  for (CachedProgram* program : cache_.members(*call.entry)) {
    const auto inputs = bind_inputs(program->capture.program, call.inputs);
    if (!inputs || (!program->holders.empty() &&
                    !std::ranges::equal(count_holders(call, *inputs), program->holders,
                                        std::greater_equal()))) {
      cache_.retire(*program);
    } else if (found == nullptr) {
      found = program;
    }
  }
  return found;
}

bool ProgramRunner::is_due_for_check(const Invocation& call, const CachedProgram& program) const {
  // Only then does it show whether the step's own code clears or reads them.
  if (!program.seen_with_gradients && has_gradients(call)) {
    return true;
  }
  if (!program.confirmed_at) {
    return program.runs > 0;
  }
  return options_.verify_every && program.runs - *program.confirmed_at >= *options_.verify_every;
}

CachedProgram& ProgramRunner::capture_and_match(const Invocation& call,
                                                const CachedProgram* expected) {
  const std::vector<CachedProgram*> members = cache_.members(*call.entry);
  CaptureOptions options{.generators = call.described.generators,
                         .resident_bytes = capture_allowance(),
                         .large_bytes = bytes_to_sketch_from(),
                         .earlier = expected != nullptr ? &expected->capture.program : nullptr};
  for (const CachedProgram* member : members) {
    for (const GeneratorUse& use : member->capture.program.generators) {
      options.generators.push_back(use.generator);
    }
  }
  Arena::shrink_shared();
  Capture fresh = capture(call.function, call.inputs, options);
  std::string new_outcome;
  for (CachedProgram* member : members) {
    Comparison comparison = compare(member->capture.program, fresh.program);
    if (comparison.verdict == Comparison::Verdict::kOtherOutcome) {
      new_outcome = std::move(comparison.difference);
    } else if (comparison.verdict == Comparison::Verdict::kSame &&
               member->capture.signature == fresh.signature) {
      member->confirmed_at = member->runs;
      member->seen_with_gradients = member->seen_with_gradients || has_gradients(call);
      member->capture.peak_bytes = fresh.peak_bytes;
      return *member;
    } else if (!member->confirmed_at &&
               fresh.program.ops.size() < member->capture.program.ops.size()) {
      // Its first run filled a cache. The shorter program has a second capture of its own to
      // pass.
      cache_.retire(*member);
    } else {
      throw Refusal(format("two captures of it differ, although no guard did: {}. It depends on "
                           "something that a program cannot follow, such as a counter, a clock, a "
                           "random number from outside torch, or a tensor that it rebinds",
                           comparison.difference.empty() ? "it returns other plain values"
                                                         : comparison.difference),
                    "Pass what changes as a tensor argument, or update a buffer in place")
          .at({});
    }
  }
  if (!new_outcome.empty()) {
    note_surprise(*call.entry, new_outcome);
  }
  CachedProgram program;
  program.entry = call.entry;
  program.seen_with_gradients = has_gradients(call);
  // A step that sets a flag on its first call gets a new key, but need not be captured a third
  // time.
  if (const CachedProgram* previous = cache_.latest();
      previous != nullptr && previous->runs > 0 &&
      compare(previous->capture.program, fresh.program).verdict == Comparison::Verdict::kSame) {
    program.confirmed_at = 0;
  }
  program.capture = std::move(fresh);
  return cache_.insert(std::move(program));
}

std::int64_t ProgramRunner::capture_allowance() const {
  const BudgetRule& rule = rule_of(options_.memory_budget);
  return rule.kind == BudgetRule::Kind::kNone ? kUnlimitedBytes : rule.bytes;
}

std::int64_t ProgramRunner::bytes_to_sketch_from() const {
  const BudgetRule& rule = rule_of(options_.memory_budget);
  if (options_.exact || options_.strategy.without_graph_optimization ||
      rule.kind == BudgetRule::Kind::kNone) {
    return kUnlimitedBytes;
  }
  return rule.kind == BudgetRule::Kind::kBytes
             ? std::max(rule.bytes / kLargeValuesPerBudget, kSmallestSketchedBytes)
             : kSketchedBytesOfRelativeBudgets;
}

std::vector<at::Tensor> ProgramRunner::make_ready(const Invocation& call, CachedProgram& cached) {
  const Program& program = cached.capture.program;
  std::optional<std::vector<at::Tensor>> inputs = bind_inputs(program, call.inputs);
  if (!inputs) {
    cache_.retire(cached);
    throw Refusal("it rebinds or reshapes a tensor that it reads from its closure",
                  "Write into that tensor with copy_()")
        .at({});
  }
  require_separate_writes(program, call.inputs, *inputs);
  cache_.touch(cached);
  if (!cached.planned || !cached.planned->suits(*inputs)) {
    const std::optional<std::int64_t> budget =
        resolve_budget(rule_of(options_.memory_budget), cached.capture.plain_peak_bytes,
                       [&] { return available_memory(program.device); });
    const DistributedStrategy& strategy = options_.strategy;
    const Timing worthwhile = cache_.plans().empty() ? Timing::kCareful : Timing::kQuick;
    const PassOptions passes{
        .recompute = strategy.recompute ? strategy.recompute_configs : RecomputeConfigs(),
        .optimizes = !strategy.without_graph_optimization,
        .exact = options_.exact,
        .timing = budget == kUnlimitedBytes ? Timing::kAsCaptured : worthwhile,
        .weight_of_input = training_.weights_of(*inputs)};
    // Passes run the ops that they make, to measure them.
    const auto meter = MemoryMeter::start(program.device, capture_allowance());
    PlannedProgram planned = plan_program(program, *inputs, budget, passes, cache_.plans());
    cached.capture.peak_bytes = std::max(cached.capture.peak_bytes, meter->peak());
    if (budget && planned.plan.peak > *budget) {
      throw BudgetError(
          format("no plan fits the memory budget of {} ({} bytes). The smallest found needs "
                 "{} ({} bytes), and the plain step {}. Raise the budget or shrink the "
                 "batch.\n{}",
                 format_bytes(*budget), *budget, format_bytes(planned.plan.peak), planned.plan.peak,
                 format_bytes(cached.capture.plain_peak_bytes),
                 describe_peak(ProgramSummary(std::make_shared<PlannedProgram>(planned)))),
          planned.plan.peak);
    }
    add_all_reduces(planned.schedule, training_.reduced_buckets());
    cached.planned = std::make_shared<PlannedProgram>(std::move(planned));
    cached.budget_bytes = budget == kUnlimitedBytes ? std::nullopt : budget;
  }
  cached.holders = count_holders(call, *inputs);
  return std::move(*inputs);
}

std::variant<Returned, GuardMiss> ProgramRunner::attempt(const Invocation& call,
                                                         CachedProgram& cached,
                                                         bool follows_capture) {
  const std::vector<at::Tensor> inputs = make_ready(call, cached);
  const PlannedProgram& planned = latest().second;
  const Program& program = planned.program;
  const bool is_fresh = follows_capture || cached.runs == 0;
  if (is_fresh || !has_gradients(call)) {
    backend_for(program.device).reserve(program.device, planned.segments, is_fresh);
  }
  // A device's meter gets no limit, since it would wait for the device to give segments back.
  const auto meter =
      program.device.is_cpu()
          ? MemoryMeter::start(
                program.device,
                cached.budget_bytes.value_or(std::max(capture_allowance(), planned.plan.peak)),
                cached.layout.begin_run(planned.plan.peak))
          : MemoryMeter::start(program.device, kUnlimitedBytes);
  has_added_gradients_ = options_.optimizer.core || has_gradients(call);
  auto outcome = execute(program, planned.schedule, inputs, training_.sink(), *meter);
  has_added_gradients_ = false;
  if (auto* miss = std::get_if<GuardMiss>(&outcome)) {
    return std::move(*miss);
  }
  cached.layout.end_run();
  update_originals(program, call.inputs, inputs);
  ++cached.runs;
  cached.measured_peak_bytes = meter->peak();
  return Returned{.tensors = std::move(std::get<std::vector<at::Tensor>>(outcome)),
                  .layout = cached.capture.layout,
                  .signature = {}};
}

void ProgramRunner::note_step(const Invocation& call, const CachedProgram& program, bool captured) {
  captures_in_a_row_ = captured && program.runs == 1 ? captures_in_a_row_ + 1 : 0;
  if (captures_in_a_row_ == kCapturesInARowToWarnAt) {
    call.function.warn(format(
        "refleet has captured a new program at each of the last {} steps, which is slow: a shape "
        "or a plain value keeps changing. Pad batches to a few shapes, and pass changing numbers "
        "as tensors.",
        kCapturesInARowToWarnAt));
  }
  if (const auto& failures = latest().second.fusion_notes.failures;
      !failures.empty() && !std::exchange(warned_of_kernels_, true)) {
    call.function.warn(
        format("refleet runs ATen's ops in place of fused kernels, which is slower, because {}.",
               *failures.begin()));
  }
  const bool is_smallest = rule_of(options_.memory_budget).kind == BudgetRule::Kind::kSmallest;
  const std::int64_t limit =
      is_smallest ? latest().second.plan.peak : program.budget_bytes.value_or(kUnlimitedBytes);
  if (program.measured_peak_bytes > limit && !std::exchange(warned_of_overrun_, true)) {
    call.function.warn(format(
        "a step took {} bytes, over its budget of {}: a kernel needed more temporary memory than "
        "when it was captured. Lower the budget by the difference.",
        program.measured_peak_bytes, limit));
  }
}

}  // namespace refleet::detail
