// The programs of a compiled step. They are cached by a key: the shapes of the step's tensors,
// torch's settings and, if the step's code does not run at every step, all that it may depend on.
// A capture tells apart those with one key. So do their guards, a guard being an op whose result
// the step's code saw, as it does that of item().
#pragma once

#include <refleet/options.h>

#include <array>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compile/auto_plans.h"
#include "compile/capture/capture.h"
#include "compile/execute/block_layout.h"
#include "compile/program_training.h"
#include "compile/schedule/plan_program.h"

namespace refleet::detail {

/// What the programs with one key have in common.
struct CacheEntry {
  std::string key;
  /// The part of the key that does not depend on sizes.
  std::string settings;
  /// StepCall::key at the latest step.
  std::string described;
  std::int64_t steps = 0;
  /// The recent steps that needed a new program, although the caller had changed nothing.
  std::deque<std::int64_t> recompilations;
};

struct CachedProgram {
  /// Roughly what it takes to keep the program, its constants included.
  [[nodiscard]] std::int64_t bytes() const;

  std::shared_ptr<CacheEntry> entry;
  Capture capture;
  /// Null until the program is first made ready to run.
  std::shared_ptr<const PlannedProgram> planned;
  AutoPlans auto_plans;
  /// At the latest call. Nothing if the step has no limit in bytes.
  std::optional<std::int64_t> budget_bytes;
  /// For runs that begin without gradients, and with them.
  std::array<BlockLayout, 2> layouts;
  std::int64_t runs = 0;
  /// The value of `runs` when a later capture last found the same program.
  std::optional<std::int64_t> confirmed_at;
  bool captured_with_gradients = false;
  std::int64_t measured_peak_bytes = 0;
  /// The highest of all its captures, planning included.
  std::int64_t capture_peak_bytes = 0;
  /// Invocation::use_counts() at the latest run.
  std::vector<std::size_t> use_counts;
};

/// One call of the step.
struct Invocation {
  [[nodiscard]] bool has_gradients() const;
  /// The references to each of a program's inputs, or 0 where they do not matter. A C++ module can
  /// swap a member tensor without telling us, but the old tensor then loses a reference.
  [[nodiscard]] std::vector<std::size_t> use_counts(std::span<const at::Tensor> bound) const;

  const StepCall& described;
  StepFunction& function;
  CallInputs inputs;
  std::shared_ptr<CacheEntry> entry;
};

/// Whether the step's code runs at every step.
inline bool checks_every_step(const CompileOptions& options) {
  return options.verify_every.value_or(1) == 1;
}

/// Throws the CaptureError for a guard whose outcome keeps changing.
[[noreturn]] void refuse_unsettled(const std::string& guard);

class ProgramLookup {
 public:
  static constexpr std::size_t kMostPrograms = 256;

  ProgramLookup(const CompileOptions& options, const ProgramTraining& training)
      : options_(options), training_(training) {}

  [[nodiscard]] Invocation begin(const StepCall& described, StepFunction& function);
  /// The programs with the call's key, the latest first.
  std::vector<CachedProgram*> programs_for(const Invocation& call);
  /// The latest program with the call's key, or null. Invalidates those whose tensors have changed.
  CachedProgram* latest_valid(const Invocation& call);
  /// A program with the call's key whose first guards expect these outcomes, or null.
  CachedProgram* expecting(const Invocation& call, const std::vector<std::string>& outcomes);
  /// Whether the step must be captured again, to confirm the program.
  [[nodiscard]] bool is_due_for_check(const Invocation& call, const CachedProgram& program) const;
  /// Options for a capture of the call that use what the earlier programs know.
  CaptureOptions capture_options_for(const Invocation& call);
  /// The program that the capture has found again, or null.
  CachedProgram* match(const Invocation& call, const CapturedCall& fresh);
  /// Takes a capture that has no match. Throws CaptureError if the step's programs keep changing.
  CachedProgram& add(const Invocation& call, CapturedCall& fresh);
  /// Makes the program the latest, and forgets the oldest ones if all take too much memory.
  void select(CachedProgram& cached);

  /// Throws std::runtime_error unless there is one, with a plan.
  [[nodiscard]] const CachedProgram& latest() const;
  [[nodiscard]] std::vector<const PlannedProgram*> plans() const;
  void clear();

 private:
  /// Throws unless a step that skips its code may have a new program beside these.
  void require_explained(const Invocation& call, const Capture& fresh);
  /// Forgets the program, but keeps its plan as a start for the one that replaces it.
  void invalidate(CachedProgram& program);

  const CompileOptions& options_;
  const ProgramTraining& training_;
  /// The most recently used first.
  std::list<CachedProgram> programs_;
  std::shared_ptr<const PlannedProgram> invalidated_plan_;
};

}  // namespace refleet::detail
