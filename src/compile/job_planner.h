// Plans a compiled step under a memory limit. It gives up speed only as far as the limit asks:
// first the weights are updated in backward, then the planner recomputes and offloads activations,
// and last the job's lasting tensors go to the host, as many as make the step fastest.
#pragma once

#include <refleet/options.h>
#include <refleet/report.h>

#include <memory>
#include <span>
#include <vector>

#include "compile/program_lookup.h"
#include "report/job_summary.h"
#include "train/memory/job_memory.h"

namespace refleet::detail {

class JobPlanner {
 public:
  /// It sets the `memory_budget` of `options` to what the limit leaves. All three must outlive it.
  JobPlanner(std::shared_ptr<JobMemory> job, CompileOptions& options,
             const ProgramTraining& training);

  /// Call first in each call of the step. Makes room for a capture.
  void begin(const Invocation& call);
  /// For a capture that has run out of memory. Returns whether more has gone to the host.
  bool make_room_for_capture();
  /// Gives the program a plan that fits the job as it is now, and its budget. Throws BudgetError,
  /// after putting the job's tensors back where they were.
  void update_plan(const Invocation& call, CachedProgram& cached,
                   std::span<const at::Tensor> inputs, std::vector<const PlannedProgram*> earlier);
  /// Starts afresh, and brings back what was on the device before the first call.
  void reset();

  /// What the latest call's capture could take, with the slack.
  [[nodiscard]] std::int64_t capture_bytes() const { return capture_bytes_; }
  /// What a meter will count in the next run, though the limit counts it outside the plan.
  [[nodiscard]] std::int64_t lasting_bytes() const;
  void complete(Report& report, const PlannedProgram& planned) const;

 private:
  struct Attempt {
    std::shared_ptr<const PlannedProgram> planned;
    std::int64_t budget = 0;
    double seconds = 0;
    std::vector<bool> is_on_host;
  };

  [[nodiscard]] JobSurvey survey() const;
  /// State and gradients that do not exist yet leave their room to a capture.
  [[nodiscard]] JobSurvey survey_of_existing() const;
  bool move_existing_until(std::int64_t wanted);
  /// Applies the survey, and replaces it with one of the result.
  void apply(JobSurvey& found);
  void place(JobSurvey& found, const std::vector<bool>& is_on_host);
  /// What the step may reserve.
  [[nodiscard]] std::int64_t step_room(const JobSurvey& found) const;
  [[nodiscard]] JobLayout layout(const JobSurvey& found, std::span<const at::Tensor> inputs) const;
  /// Whether the weights should be updated in backward.
  [[nodiscard]] bool wants_early_updates(const JobSurvey& found, const Capture& capture) const;
  /// Returns whether more has gone to the host.
  bool make_room(JobSurvey& found, std::int64_t wanted) const;
  /// Plans for the survey as it is. If no plan fits, the result has none, or it throws if
  /// `is_last`.
  Attempt attempt(const JobSurvey& found, Capture& capture, std::span<const at::Tensor> inputs,
                  std::span<const PlannedProgram* const> earlier, bool is_last);
  Attempt search(JobSurvey& found, Capture& capture, std::span<const at::Tensor> inputs,
                 std::vector<const PlannedProgram*> earlier);
  [[nodiscard]] double seconds_after_backward(const JobSurvey& found, double per_byte) const;

  std::shared_ptr<JobMemory> job_;
  CompileOptions& options_;
  const ProgramTraining& training_;
  OptimizerCore* optimizer_;
  /// Of the call that is being planned.
  JobTensors tensors_;
  bool has_planned_ = false;
  /// Once set, these two stay so, since plans would otherwise keep changing.
  bool updates_in_backward_ = false;
  bool has_gradients_ = false;
  std::int64_t capture_bytes_ = 0;
  /// What was on the device before the first call.
  std::vector<WeakStorage> first_on_device_;
  /// It holds no storages.
  JobSurvey latest_;
};

}  // namespace refleet::detail
