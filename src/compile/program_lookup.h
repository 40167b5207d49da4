// Finds the program for a call of a compiled step, and captures one if there is none. Programs are
// cached by a key (shapes, plain arguments, settings). Those with one key differ in what their
// guards expect, a guard being an op whose result the step's code saw, as it does that of item().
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
#include "compile/schedule/plan_program.h"

namespace refleet::detail {

/// What the programs with one key have in common.
struct CacheEntry {
  std::string key;
  std::int64_t steps = 0;
  /// The recent steps at which a guard had an outcome that no program expected.
  std::deque<std::int64_t> recompilations;
};

struct CachedProgram {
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

/// Throws the CaptureError for a guard whose outcome keeps changing.
[[noreturn]] void refuse_unsettled(const std::string& guard);

class ProgramLookup {
 public:
  static constexpr std::size_t kCapacity = 32;

  explicit ProgramLookup(const CompileOptions& options) : options_(options) {}

  [[nodiscard]] Invocation begin(const StepCall& described, StepFunction& function) const;
  /// The latest program with the call's key, or null. Invalidates those whose tensors have changed.
  CachedProgram* latest_valid(const Invocation& call);
  /// A program with the call's key whose first guards expect these outcomes, or null.
  CachedProgram* expecting(const Invocation& call, const std::vector<std::string>& outcomes);
  /// Whether the step must be captured again, to confirm the program.
  [[nodiscard]] bool is_due_for_check(const Invocation& call, const CachedProgram& program) const;
  /// Captures the step, and returns the cached program that this confirms, or a new one.
  CachedProgram& capture_and_match(const Invocation& call, const CachedProgram* expected);
  /// Makes the program the latest, and returns its inputs for this call.
  std::vector<at::Tensor> select(const Invocation& call, CachedProgram& cached);

  /// Throws std::runtime_error unless there is one, with a plan.
  [[nodiscard]] const CachedProgram& latest() const;
  [[nodiscard]] std::vector<const PlannedProgram*> plans() const;
  void clear();

 private:
  std::vector<CachedProgram*> programs_for(const Invocation& call);
  /// Forgets the program, but keeps its plan as a start for the one that replaces it.
  void invalidate(CachedProgram& program);

  const CompileOptions& options_;
  /// The most recently used first.
  std::list<CachedProgram> programs_;
  std::shared_ptr<const PlannedProgram> invalidated_plan_;
};

}  // namespace refleet::detail
