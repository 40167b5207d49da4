// Runs one call of a compiled step: looks up its program, has a plan built if there is none, and
// executes that. When a guard fails, it starts again with the program for the guard's new outcome.
#pragma once

#include <refleet/report.h>

#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "compile/execute/executor.h"
#include "compile/program_lookup.h"
#include "compile/program_training.h"

namespace refleet::detail {

/// For one thread at a time. `options` and `training` must outlive it.
class ProgramRunner {
 public:
  ProgramRunner(const CompileOptions& options, const ProgramTraining& training)
      : options_(options), training_(training) {}

  Returned run(const StepCall& described, StepFunction& function);
  void prepare(const StepCall& described, StepFunction& function);
  void forget_programs() { lookup_.clear(); }

  /// Whether a run has failed midway since this was last asked, so that running the step again
  /// might count part of it twice.
  bool take_added_gradients() { return std::exchange(has_added_gradients_, false); }

  /// Both throw std::runtime_error while there is no program.
  [[nodiscard]] Report report() const;
  [[nodiscard]] std::string listing() const;

 private:
  /// Gives the program a plan that suits the call, and returns its inputs.
  std::vector<at::Tensor> make_ready(const Invocation& call, CachedProgram& cached);
  /// Chooses or builds the plan, and sets the budget.
  void update_plan(CachedProgram& cached, std::span<const at::Tensor> inputs);
  std::variant<Returned, GuardMiss> attempt(const Invocation& call, CachedProgram& cached,
                                            bool follows_capture);
  void warn_after_step(const FrontEnd& front_end, const CachedProgram& cached, bool captured);

  const CompileOptions& options_;
  const ProgramTraining& training_;
  ProgramLookup lookup_{options_};
  bool has_added_gradients_ = false;
  int captures_in_a_row_ = 0;
  bool warned_of_overrun_ = false;
  bool warned_of_kernels_ = false;
};

}  // namespace refleet::detail
