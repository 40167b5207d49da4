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

namespace refleet::detail {
namespace {

/// Guards have not settled if one key needs this many new programs within so many steps.
constexpr std::size_t kMostRecompilations = 6;
constexpr std::int64_t kRecompilationSteps = 32;

void count_recompilation(CacheEntry& entry, const std::string& guard) {
  std::erase_if(entry.recompilations,
                [&](std::int64_t step) { return step <= entry.steps - kRecompilationSteps; });
  if (entry.recompilations.size() + 1 >= kMostRecompilations) {
    refuse_unsettled(guard);
  }
  entry.recompilations.push_back(entry.steps);
}

}  // namespace

void refuse_unsettled(const std::string& guard) {
  throw Refusal(
      format("its guards do not settle: {} keeps showing new values or shapes, and each "
             "needs a program of its own",
             guard),
      "If the value only feeds a log line, return the tensor from the loss function and call "
      "item() outside. If it steers the code (layer drop, routing to experts, boolean indexing), "
      "use masks or torch.where")
      .at({});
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

Invocation ProgramLookup::begin(const StepCall& described, StepFunction& function) const {
  if (at::SavedTensorDefaultHooks::get_hooks()) {
    throw Refusal("it is called under saved-tensor hooks, which a program would not run",
                  "Move the hooks into the loss function")
        .at({});
  }
  CallInputs inputs(described);
  std::string key = format("{} {}{}{}", described.key.size(), described.key,
                           describe_settings(inputs.device.type()), inputs.describe());
  const auto known = std::ranges::find_if(
      programs_, [&](const CachedProgram& program) { return program.entry->key == key; });
  auto entry = known != programs_.end()
                   ? known->entry
                   : std::make_shared<CacheEntry>(CacheEntry{.key = std::move(key)});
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
  return options_.verify_every && program.runs - *program.confirmed_at >= *options_.verify_every;
}

CachedProgram& ProgramLookup::capture_and_match(const Invocation& call,
                                                const CachedProgram* expected) {
  const std::vector<CachedProgram*> candidates = programs_for(call);
  CaptureOptions options = capture_options(options_, call.inputs.device);
  if (expected != nullptr) {
    options.earlier = &expected->capture.program;
    options.inference.small_bytes = expected->capture.small_bytes;
    if (expected->planned && rule_of(options_.memory_budget).kind == BudgetRule::Kind::kSmallest) {
      options.inference.planned_bytes = expected->planned->plan.peak;
    }
  }
  options.generators = call.described.generators;
  for (const CachedProgram* cached : candidates) {
    for (const GeneratorUse& use : cached->capture.program.generators) {
      options.generators.push_back(use.generator);
    }
  }
  Capture fresh = capture(call.function, call.inputs, options);

  std::string new_outcome;
  for (CachedProgram* cached : candidates) {
    const auto [verdict, difference] = compare(cached->capture.program, fresh.program);
    if (verdict == Comparison::Verdict::kOtherOutcome) {
      new_outcome = difference;
    } else if (verdict == Comparison::Verdict::kSame &&
               cached->capture.signature == fresh.signature) {
      cached->confirmed_at = cached->runs;
      cached->captured_with_gradients |= call.has_gradients();
      cached->capture.peak_bytes = fresh.peak_bytes;
      return *cached;
    } else if (!cached->confirmed_at &&
               fresh.program.ops.size() < cached->capture.program.ops.size()) {
      // The step's first run filled a cache of its own. The shorter program must be confirmed too.
      invalidate(*cached);
    } else {
      throw Refusal(format("two captures of it differ, although no guard did: {}. It depends on "
                           "something that a program cannot follow, such as a counter, a clock, a "
                           "random number from outside torch, or a tensor that it rebinds",
                           difference.empty() ? "it returns other plain values" : difference),
                    "Pass what changes as a tensor argument, or update a buffer in place")
          .at({});
    }
  }
  if (!new_outcome.empty()) {
    count_recompilation(*call.entry, new_outcome);
  }
  // A step that sets a flag on its first call gets a new key, but needs no third capture.
  const bool repeats_latest = !programs_.empty() && programs_.front().runs > 0 &&
                              compare(programs_.front().capture.program, fresh.program).verdict ==
                                  Comparison::Verdict::kSame;
  programs_.push_front({.entry = call.entry,
                        .capture = std::move(fresh),
                        .confirmed_at = repeats_latest ? std::optional(0) : std::nullopt,
                        .captured_with_gradients = call.has_gradients()});
  if (programs_.size() > kCapacity) {
    programs_.pop_back();
  }
  return programs_.front();
}

std::vector<at::Tensor> ProgramLookup::select(const Invocation& call, CachedProgram& cached) {
  std::optional<std::vector<at::Tensor>> inputs = call.inputs.bind(cached.capture.program);
  if (!inputs) {
    invalidate(cached);
    throw Refusal("it rebinds or reshapes a tensor that it reads from its closure",
                  "Write into that tensor with copy_()")
        .at({});
  }
  call.inputs.require_separate_writes(cached.capture.program, *inputs);
  const auto place = std::ranges::find_if(
      programs_, [&](const CachedProgram& other) { return &other == &cached; });
  programs_.splice(programs_.begin(), programs_, place);
  return std::move(*inputs);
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
