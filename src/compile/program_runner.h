// Finds, captures, plans and runs the program that suits each call of a compiled step.
#pragma once

#include <refleet/detail/step_function.h>
#include <refleet/options.h>
#include <refleet/report.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "compile/execute/executor.h"
#include "compile/program_cache.h"
#include "compile/program_training.h"

namespace refleet::detail {

/// For one thread at a time. The options and `training` must outlive it.
class ProgramRunner {
 public:
  /// One call, as it goes through the runner.
  struct Invocation {
    const StepCall& described;
    StepFunction& function;
    CallInputs inputs;
    std::shared_ptr<CacheEntry> entry;
  };

  ProgramRunner(const CompileOptions& options, ProgramTraining& training)
      : options_(options), training_(training) {}

  Returned run(const StepCall& described, StepFunction& function);
  void prepare(const StepCall& described, StepFunction& function);
  void forget_programs() { cache_.clear(); }

  /// Whether a run has failed midway since this was last asked, so that running the step again
  /// might count part of it twice.
  bool take_added_gradients() { return std::exchange(has_added_gradients_, false); }

  /// Both throw std::runtime_error while there is no program.
  [[nodiscard]] Report report() const;
  [[nodiscard]] std::string listing() const;

 private:
  [[nodiscard]] std::pair<const CachedProgram&, const PlannedProgram&> latest() const;
  [[nodiscard]] Invocation begin(const StepCall& described, StepFunction& function) const;
  /// Also drops the family's programs whose tensors may have been swapped for others.
  CachedProgram* latest_valid(const Invocation& call);
  [[nodiscard]] bool is_due_for_check(const Invocation& call, const CachedProgram& program) const;
  /// Captures the step, and returns the cached program that this confirms, or a new one.
  CachedProgram& capture_and_match(const Invocation& call, const CachedProgram* expected);
  [[nodiscard]] std::int64_t capture_allowance() const;
  /// Only a program that may be tiled can do without its wide values.
  [[nodiscard]] std::int64_t bytes_to_sketch_from() const;
  /// Gives the program a plan that suits the call, and returns its inputs.
  std::vector<at::Tensor> make_ready(const Invocation& call, CachedProgram& cached);
  std::variant<Returned, GuardMiss> attempt(const Invocation& call, CachedProgram& cached,
                                            bool follows_capture);
  void note_step(const Invocation& call, const CachedProgram& program, bool captured);

  const CompileOptions& options_;
  ProgramTraining& training_;
  ProgramCache cache_;
  bool has_added_gradients_ = false;
  int captures_in_a_row_ = 0;
  bool warned_of_overrun_ = false;
  bool warned_of_kernels_ = false;
};

}  // namespace refleet::detail
