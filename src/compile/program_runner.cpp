#include "compile/program_runner.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "base/format.h"
#include "compile/program_builder.h"
#include "compile/program_summary.h"
#include "ir/printer.h"
#include "report/plan_summary.h"

namespace refleet::detail {
namespace {

constexpr int kCapturesInARowToWarnAt = 16;

/// `cause` is a clause, or "" if nothing in particular is to blame.
void check_capture_peak(const FrontEnd& front_end, const CachedProgram& cached, std::int64_t peak,
                        const std::string& cause) {
  if (const std::int64_t budget = cached.budget_bytes.value_or(kUnlimitedBytes); peak > budget) {
    front_end.warn(format(
        "capturing the step took {} ({} bytes), over its budget of {} ({} bytes): {}. Steps that "
        "do not capture keep the budget, but leave this much memory free for each new shape's "
        "first two.",
        format_bytes(peak), peak, format_bytes(budget), budget,
        cause.empty() ? "a capture holds whatever the step's code does, and runs most ops whole"
                      : cause));
  }
}

/// For "auto". Before it gives up on the plans that it has, the heap returns what it holds free.
std::int64_t free_memory_for(const CachedProgram& cached, std::span<const at::Tensor> inputs) {
  const c10::Device device = cached.capture.program.device;
  const std::int64_t free_bytes = available_memory(device);
  if (!device.is_cpu() || cached.auto_plans.best(inputs, free_bytes) != nullptr) {
    return free_bytes;
  }
  trim_heap();
  return available_memory(device);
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
  const Invocation call = lookup_.begin(described, function);
  CachedProgram* program = lookup_.latest_valid(call);
  bool captured = false;
  // Guards that differ between runs on the same data could otherwise keep this loop going for ever.
  for (std::size_t tries = 0;; ++tries) {
    if (program == nullptr || lookup_.is_due_for_check(call, *program) ||
        tries > ProgramLookup::kCapacity) {
      program = &lookup_.capture_and_match(call, program);
      captured = true;
    }
    auto outcome = attempt(call, *program, captured);
    if (auto* returned = std::get_if<Returned>(&outcome)) {
      ++call.entry->steps;
      // A program's many small objects lie between the tensors that its capture has freed, so each
      // new shape would leave more holes in the heap.
      if (captured) {
        trim_heap_if_grown();
      }
      warn_after_step(function, *program, captured);
      return std::move(*returned);
    }
    const GuardMiss& miss = std::get<GuardMiss>(outcome);
    if (captured) {
      refuse_unsettled(program->planned->program.ops[miss.op].label());
    }
    program = lookup_.expecting(call, miss.outcomes);
  }
}

void ProgramRunner::prepare(const StepCall& described, StepFunction& function) {
  const Invocation call = lookup_.begin(described, function);
  CachedProgram* program = lookup_.latest_valid(call);
  make_ready(call, program != nullptr ? *program : lookup_.capture_and_match(call, nullptr));
}

Report ProgramRunner::report() const {
  const CachedProgram& cached = lookup_.latest();
  const PlannedProgram& planned = *cached.planned;
  const auto summary = std::make_shared<ProgramSummary>(cached.planned, cached.capture.program);
  return {.budget_bytes = cached.budget_bytes,
          .peak_bytes = planned.plan.peak,
          .plain_peak_bytes = cached.capture.plain_peak_bytes,
          .capture_peak_bytes = cached.capture_peak_bytes,
          .measured_peak_bytes = cached.measured_peak_bytes,
          .recomputed_ops = std::ssize(planned.schedule) - std::ssize(planned.program.ops),
          .predicted_overhead = planned.overhead(),
          .details = describe_recomputation(*summary) + describe_peak(*summary) +
                     describe_fusion(planned.fusion_notes),
          .plan = summary};
}

std::string ProgramRunner::listing() const {
  const PlannedProgram& planned = *lookup_.latest().planned;
  return print_program(planned.program, planned.schedule);
}

std::vector<at::Tensor> ProgramRunner::make_ready(const Invocation& call, CachedProgram& cached) {
  std::vector<at::Tensor> inputs = lookup_.select(call, cached);
  update_plan(cached, inputs);
  // This is 0 unless there has been a capture or a new plan since the last call.
  const std::int64_t peak = std::exchange(cached.capture.peak_bytes, 0);
  cached.capture_peak_bytes = std::max(cached.capture_peak_bytes, peak);
  check_capture_peak(call.function, cached, peak, cached.capture.hindrance);
  cached.use_counts = call.use_counts(inputs);
  return inputs;
}

void ProgramRunner::update_plan(CachedProgram& cached, std::span<const at::Tensor> inputs) {
  const BudgetRule& rule = rule_of(options_.memory_budget);
  const bool is_auto = rule.kind == BudgetRule::Kind::kAuto;
  const std::int64_t free_bytes = is_auto ? free_memory_for(cached, inputs) : 0;
  const std::int64_t plain_bytes = cached.capture.plain_peak_bytes;
  const std::optional<std::int64_t> budget =
      resolve_budget(rule, plain_bytes, [&] { return free_bytes; });
  const auto build = [&](std::span<const PlannedProgram* const> earlier) {
    cached.planned = build_program(cached.capture, inputs, budget, options_, training_, earlier);
    cached.layouts = {};
    if (is_auto) {
      cached.auto_plans.add(
          {.planned = cached.planned, .free_bytes = free_bytes, .is_tight = budget < plain_bytes});
    }
  };
  if (const AutoPlans::Entry* kept = cached.auto_plans.best(inputs, free_bytes)) {
    if (kept->is_outgrown(free_bytes)) {
      // A search that started from a smaller plan would be content with it.
      build({});
    } else {
      cached.planned = kept->planned;
    }
  } else if (is_auto || !cached.planned || !cached.planned->suits(inputs)) {
    build(lookup_.plans());
  }
  if (budget && *budget != kUnlimitedBytes) {
    cached.budget_bytes = std::max(*budget, cached.planned->plan.peak);
  }
}

std::variant<Returned, GuardMiss> ProgramRunner::attempt(const Invocation& call,
                                                         CachedProgram& cached,
                                                         bool follows_capture) {
  const std::vector<at::Tensor> inputs = make_ready(call, cached);
  const PlannedProgram& planned = *cached.planned;
  const Program& program = planned.program;
  const bool is_fresh = follows_capture || cached.runs == 0;
  if (is_fresh || !call.has_gradients()) {
    backend_for(program.device).reserve(program.device, planned.segments, is_fresh);
  }
  // A device's meter gets no limit, since it would wait for the device to give segments back.
  const std::int64_t limit =
      cached.budget_bytes.value_or(std::max(resident_bytes_for(options_), planned.plan.peak));
  BlockLayout& layout = cached.layouts.at(call.has_gradients() ? 1 : 0);
  bool has_succeeded = false;
  const auto end_run = c10::make_scope_exit([&] { layout.end_run(has_succeeded); });
  const auto meter =
      program.device.is_cpu()
          ? MemoryMeter::start(program.device, limit, layout.begin_run(planned.plan.peak))
          : MemoryMeter::start(program.device, kUnlimitedBytes);
  has_added_gradients_ = options_.optimizer.core || call.has_gradients();
  auto outcome = execute(program, planned.schedule, inputs, training_.sink(), *meter);
  has_added_gradients_ = false;
  if (auto* miss = std::get_if<GuardMiss>(&outcome)) {
    return std::move(*miss);
  }
  has_succeeded = true;
  call.inputs.update_originals(program, inputs);
  ++cached.runs;
  cached.measured_peak_bytes = meter->peak();
  return Returned{.tensors = std::move(std::get<std::vector<at::Tensor>>(outcome)),
                  .layout = cached.capture.layout};
}

void ProgramRunner::warn_after_step(const FrontEnd& front_end, const CachedProgram& cached,
                                    bool captured) {
  const bool is_first_step = captured && cached.runs == 1;
  if (const std::int64_t peak = cached.measured_peak_bytes + cached.planned->constant_bytes;
      is_first_step && peak > cached.capture_peak_bytes &&
      cached.measured_peak_bytes <= cached.budget_bytes) {
    check_capture_peak(front_end, cached, peak, "the program's constants were made in this step");
  }
  captures_in_a_row_ = is_first_step ? captures_in_a_row_ + 1 : 0;
  if (captures_in_a_row_ == kCapturesInARowToWarnAt) {
    front_end.warn(format(
        "refleet has captured a new program at each of the last {} steps, which is slow: a shape "
        "or a plain value keeps changing. Pad batches to a few shapes, and pass changing numbers "
        "as tensors.",
        kCapturesInARowToWarnAt));
  }
  if (const auto& failures = cached.planned->fusion_notes.failures;
      !failures.empty() && !std::exchange(warned_of_kernels_, true)) {
    front_end.warn(
        format("refleet runs ATen's ops in place of fused kernels, which is slower, because {}.",
               *failures.begin()));
  }
  const bool is_smallest = rule_of(options_.memory_budget).kind == BudgetRule::Kind::kSmallest;
  const std::int64_t limit =
      is_smallest ? cached.planned->plan.peak : cached.budget_bytes.value_or(kUnlimitedBytes);
  if (cached.measured_peak_bytes > limit && !std::exchange(warned_of_overrun_, true)) {
    front_end.warn(format(
        "a step took {} bytes, over its budget of {}: a kernel needed more temporary memory than "
        "when it was captured. Lower the budget by the difference.",
        cached.measured_peak_bytes, limit));
  }
}

}  // namespace refleet::detail
