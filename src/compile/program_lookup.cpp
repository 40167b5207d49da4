#include "compile/program_lookup.h"

#include <ATen/SavedTensorHooks.h>

#include <algorithm>
#include <functional>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/refusal.h"
#include "compile/program_builder.h"
#include "ir/comparison.h"
#include "ir/verifier.h"

namespace refleet::detail {
namespace {

/// Programs have not settled if one key needs this many new ones within so many steps.
constexpr std::size_t kMostRecompilations = 6;
constexpr std::int64_t kRecompilationSteps = 32;
/// Older programs go when all take more than this. A new one costs more with `verify_every`.
constexpr std::int64_t kMostCachedBytes = 16 << 20;
constexpr std::size_t kFewestPrograms = 8;
constexpr std::size_t kFewestUncheckedPrograms = 32;
/// An op with its operands, results, values and texts, and its place in a plan.
constexpr std::int64_t kBytesPerOp = 1500;

/// Returns false if that makes too many.
bool count_recompilation(CacheEntry& entry) {
  std::erase_if(entry.recompilations,
                [&](std::int64_t step) { return step <= entry.steps - kRecompilationSteps; });
  if (entry.recompilations.size() + 1 >= kMostRecompilations) {
    return false;
  }
  entry.recompilations.push_back(entry.steps);
  return true;
}

}  // namespace

void refuse_unsettled(const std::string& guard) {
  throw Refusal(
      format("its guards do not settle: {} keeps showing new values or shapes, and each "
             "needs a program of its own",
             guard),
      "If the value feeds an op, keep it as a tensor. If it steers the code (layer drop, routing "
      "to experts, boolean indexing), use masks or torch.where. If it only feeds a log line, leave "
      "out verify_every")
      .at({});
}

std::int64_t CachedProgram::bytes() const {
  const std::size_t ops = capture.program.ops.size();
  return planned ? planned->constant_bytes +
                       (kBytesPerOp *
                        static_cast<std::int64_t>((2 * ops) + planned->program.ops.size()))
                 : kBytesPerOp * static_cast<std::int64_t>(ops);
}

bool Invocation::has_gradients() const {
  return std::ranges::any_of(inputs.tensors, [](const at::Tensor& tensor) {
    return tensor.requires_grad() && tensor.is_leaf() && tensor.grad().defined();
  });
}

std::vector<std::size_t> Invocation::use_counts(std::span<const at::Tensor> bound) const {
  std::vector<std::size_t> counts(bound.size());
  for (std::size_t index = 0; index < bound.size() && !described.sees_rebinding; ++index) {
    counts[index] = bound[index].use_count();
  }
  for (const int argument : inputs.arguments) {
    counts[argument] = 0;
  }
  return counts;
}

Invocation ProgramLookup::begin(const StepCall& described, StepFunction& function) {
  if (at::SavedTensorDefaultHooks::get_hooks()) {
    throw Refusal("it is called under saved-tensor hooks, which a program would not run",
                  "Move the hooks into the loss function")
        .at({});
  }
  CallInputs inputs(described);
  // Where the code runs, it shows by itself what a change in its state means.
  std::string settings = format("{} {}", training_.key(), describe_settings(inputs.device.type()));
  const std::string_view state = checks_every_step(options_) ? "" : std::string_view(described.key);
  std::string key = format("{} {}{}", state.size(), state, settings) + inputs.describe();
  programs_.remove_if([](const CachedProgram& cached) {
    return !std::ranges::all_of(std::views::values(cached.capture.program.custom_ops),
                                &CustomOp::is_still_defined);
  });
  const auto known = std::ranges::find_if(
      programs_, [&](const CachedProgram& program) { return program.entry->key == key; });
  auto entry = known != programs_.end()
                   ? known->entry
                   : std::make_shared<CacheEntry>(
                         CacheEntry{.key = std::move(key), .settings = std::move(settings)});
  return {.described = described,
          .function = function,
          .inputs = std::move(inputs),
          .entry = std::move(entry)};
}

std::vector<CachedProgram*> ProgramLookup::programs_for(const Invocation& call) {
  std::vector<CachedProgram*> found;
  for (CachedProgram& program : programs_) {
    if (program.entry == call.entry) {
      found.push_back(&program);
    }
  }
  return found;
}

CachedProgram* ProgramLookup::latest_valid(const Invocation& call) {
  CachedProgram* found = nullptr;
  for (CachedProgram* program : programs_for(call)) {
    const auto inputs = call.inputs.bind(program->capture.program);
    if (!inputs || (!program->use_counts.empty() &&
                    !std::ranges::equal(call.use_counts(*inputs), program->use_counts,
                                        std::greater_equal()))) {
      invalidate(*program);
    } else if (found == nullptr) {
      found = program;
    }
  }
  return found;
}

CachedProgram* ProgramLookup::expecting(const Invocation& call,
                                        const std::vector<std::string>& outcomes) {
  for (CachedProgram* candidate : programs_for(call)) {
    auto guards = candidate->capture.program.ops |
                  std::views::filter([](const Op& op) { return op.guard.has_value(); }) |
                  std::views::take(outcomes.size());
    if (std::ranges::equal(guards, outcomes, std::equal_to(), &Op::guard)) {
      return candidate;
    }
  }
  return nullptr;
}

bool ProgramLookup::is_due_for_check(const Invocation& call, const CachedProgram& program) const {
  // Only a capture with gradients in place shows whether the step's own code clears or reads them.
  if (!program.captured_with_gradients && call.has_gradients()) {
    return true;
  }
  if (!program.confirmed_at) {
    return program.runs > 0;
  }
  return program.runs - *program.confirmed_at >= options_.verify_every.value_or(1);
}

CaptureOptions ProgramLookup::capture_options_for(const Invocation& call) {
  CaptureOptions options = capture_options(options_, call.inputs.device);
  options.checks_every_step = checks_every_step(options_);
  options.generators = call.described.generators;
  const std::vector<CachedProgram*> candidates = programs_for(call);
  for (const CachedProgram* cached : candidates) {
    options.candidates.push_back(&cached->capture);
    for (const GeneratorUse& use : cached->capture.program.generators) {
      options.generators.push_back(use.generator);
    }
  }
  if (!candidates.empty()) {
    const CachedProgram& latest = *candidates.front();
    options.similar = &latest.capture;
    options.inference.small_bytes = latest.capture.small_bytes;
    if (latest.planned && rule_of(options_.memory_budget).kind == BudgetRule::Kind::kSmallest) {
      options.inference.planned_bytes = latest.planned->plan.peak;
    }
    return options;
  }
  const auto similar = std::ranges::find_if(programs_, [&](const CachedProgram& cached) {
    return cached.entry->settings == call.entry->settings &&
           cached.capture.program.device == call.inputs.device;
  });
  if (similar != programs_.end() && !similar->capture.needs_kernels) {
    options.similar = &similar->capture;
  }
  return options;
}

CachedProgram* ProgramLookup::match(const Invocation& call, const CapturedCall& fresh) {
  const bool is_checked = checks_every_step(options_);
  for (CachedProgram* cached : programs_for(call)) {
    const Capture& known = cached->capture;
    if (known.returned_outputs == fresh.capture.returned_outputs &&
        (is_checked || known.signature == fresh.capture.signature) &&
        compare(known.program, fresh.capture.program,
                is_checked ? Sameness::kOps : Sameness::kOpsAndData)
                .verdict == Comparison::Verdict::kSame &&
        fresh.kept.are_among(known.program.outputs)) {
      cached->confirmed_at = cached->runs;
      cached->captured_with_gradients |= call.has_gradients();
      cached->capture.peak_bytes = fresh.capture.peak_bytes;
      return cached;
    }
  }
  return nullptr;
}

void ProgramLookup::require_explained(const Invocation& call, const Capture& fresh) {
  for (CachedProgram* cached : programs_for(call)) {
    const Capture& known = cached->capture;
    const auto [verdict, difference] = compare(known.program, fresh.program);
    if (verdict == Comparison::Verdict::kOtherOutcome) {
      continue;
    }
    // The step keeps other tensors, or its first run has filled a cache of its own.
    if ((verdict == Comparison::Verdict::kSame && known.signature == fresh.signature) ||
        (!cached->confirmed_at && fresh.program.ops.size() < known.program.ops.size())) {
      invalidate(*cached);
      continue;
    }
    throw Refusal(format("two captures of it differ, although no guard did: {}. It depends on "
                         "something that only running its code can follow, such as a counter, a "
                         "clock, a random number from outside torch, or a tensor that it rebinds",
                         difference.empty() ? "it returns other plain values" : difference),
                  "Leave out verify_every, pass what changes as a tensor argument")
        .at({});
  }
}

CachedProgram& ProgramLookup::add(const Invocation& call, CapturedCall& fresh) {
  const Program& program = fresh.capture.program;
  verify(program);
  const bool is_checked = checks_every_step(options_);
  if (!is_checked) {
    require_explained(call, fresh.capture);
  }
  std::string new_outcome;
  std::string change;
  for (const CachedProgram* cached : programs_for(call) | std::views::reverse) {
    const Program& known = cached->capture.program;
    change = compare(known, program, Sameness::kOps).difference;
    const auto [was, now] = std::ranges::mismatch(
        known.ops, program.ops,
        [](auto& one, auto& other) { return same_call(one, other) && one.guard == other.guard; });
    if (was != known.ops.end() && now != program.ops.end() && same_call(*was, *now)) {
      new_outcome = now->label();
    }
  }
  if (!new_outcome.empty() && !count_recompilation(*call.entry)) {
    refuse_unsettled(new_outcome);
  }
  // A caller who changes a plain value at every step gets a program for each, and a warning.
  if (new_outcome.empty() && !change.empty() && call.entry->described == call.described.key &&
      !count_recompilation(*call.entry)) {
    throw Refusal(
        format("its ops do not settle: {}, and each change needs a program of its own", change),
        "Pass what changes as a tensor argument, draw random numbers with torch")
        .at({});
  }
  // A step that sets a flag on its first call gets a new key, but needs no third capture.
  const bool repeats_latest =
      !is_checked && !programs_.empty() && programs_.front().runs > 0 &&
      compare(programs_.front().capture.program, program).verdict == Comparison::Verdict::kSame;
  fresh.kept.add_outputs(fresh.capture.program);
  return programs_.emplace_front(
      CachedProgram{.entry = call.entry,
                    .capture = std::move(fresh.capture),
                    .confirmed_at = repeats_latest ? std::optional(0) : std::nullopt,
                    .captured_with_gradients = call.has_gradients()});
}

void ProgramLookup::select(CachedProgram& cached) {
  const auto place = std::ranges::find_if(
      programs_, [&](const CachedProgram& other) { return &other == &cached; });
  programs_.splice(programs_.begin(), programs_, place);
  const std::size_t fewest =
      checks_every_step(options_) ? kFewestPrograms : kFewestUncheckedPrograms;
  std::int64_t bytes = 0;
  std::size_t count = 0;
  programs_.remove_if([&](const CachedProgram& program) {
    bytes += program.bytes();
    ++count;
    return count > fewest && (bytes > kMostCachedBytes || count > kMostPrograms);
  });
}

const CachedProgram& ProgramLookup::latest() const {
  if (programs_.empty() || !programs_.front().planned) {
    throw std::runtime_error("the step has no program yet; call it, or its prepare(), first");
  }
  return programs_.front();
}

std::vector<const PlannedProgram*> ProgramLookup::plans() const {
  std::vector<const PlannedProgram*> found{invalidated_plan_.get()};
  for (const CachedProgram& program : programs_) {
    found.push_back(program.planned.get());
  }
  std::erase(found, nullptr);
  return found;
}

void ProgramLookup::clear() {
  programs_.clear();
  invalidated_plan_.reset();
}

void ProgramLookup::invalidate(CachedProgram& program) {
  invalidated_plan_ = std::move(program.planned);
  programs_.remove_if([&](const CachedProgram& other) { return &other == &program; });
}

}  // namespace refleet::detail
