// A memory limit for a whole job. It decides what lives on the host and how the weights are
// updated, and so how much *room* is left for a step, with the allocator's slack.
#pragma once

#include <refleet/budget.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "train/memory/job_survey.h"

namespace refleet::detail {

/// Throws std::invalid_argument if both are set.
void require_one_bound(const Budget& memory_budget, const Budget& memory_limit);

/// The most that the pinned pool may take. Throws std::invalid_argument for a share or "min".
std::int64_t resolve_host_limit(const Budget& host_limit);

/// What one weight's update takes on the device, beside its gradient.
struct UpdateBytes {
  std::int64_t temporary = 0;
  /// What is fetched from the host: all of it, and the part that is the gradient's sum.
  std::int64_t staged = 0;
  std::int64_t staged_sum = 0;
};

/// By weight.
std::vector<UpdateBytes> update_bytes_of(const JobSurvey& survey, OptimizerCore& optimizer);
/// The least room in which every optimizer can update its weights after backward.
std::int64_t least_update_bytes(const JobSurvey& survey,
                                std::span<const std::shared_ptr<OptimizerCore>> optimizers);

/// Call survey(), move_to_host_until() and apply(), and then take a new survey for the room.
class JobMemory : public std::enable_shared_from_this<JobMemory> {
 public:
  /// Throws std::invalid_argument for a share or "min".
  JobMemory(const Budget& limit, const Budget& host_limit);
  JobMemory(const JobMemory&) = delete;
  JobMemory& operator=(const JobMemory&) = delete;
  ~JobMemory();

  void add_optimizer(std::shared_ptr<OptimizerCore> optimizer);
  void remove_optimizer(const OptimizerCore* optimizer);
  [[nodiscard]] std::span<const std::shared_ptr<OptimizerCore>> optimizers() const {
    return optimizers_;
  }

  /// Each holding belongs where it was last put.
  [[nodiscard]] JobSurvey survey(const JobTensors& tensors, bool updates_in_backward);
  /// Gives more holdings to the host, until the room is `wanted` or nothing more can go. Returns
  /// whether it has given any.
  bool move_to_host_until(JobSurvey& survey, std::int64_t wanted) const;
  /// The same, but the room is also at least `with_slack` of what an update takes.
  bool make_room(JobSurvey& survey, std::int64_t wanted,
                 const std::function<std::int64_t(std::int64_t)>& with_slack) const;
  /// Puts each holding where it belongs, and tells the optimizers how to update. Returns whether
  /// the survey is out of date.
  bool apply(const JobSurvey& survey);
  /// Only moves the tensors that belong on the host there. Returns whether there were any.
  bool move_existing_to_host(const JobSurvey& survey);

  /// These are known after the first survey.
  [[nodiscard]] std::int64_t limit_bytes() const { return limit_bytes_.value_or(0); }
  [[nodiscard]] std::int64_t host_limit_bytes() const { return host_limit_bytes_; }
  /// What the allocator has reserved around the holdings, and cannot give to a step.
  [[nodiscard]] std::int64_t gap_bytes() const { return gap_bytes_; }
  /// What is left once every holding exists. It may be negative.
  [[nodiscard]] std::int64_t room(const JobSurvey& survey) const;
  /// What more the host can take.
  [[nodiscard]] std::int64_t host_room(const JobSurvey& survey) const;

  /// While the result lives, this thread's large new tensors go to the host once the device is
  /// half full. The next step brings back those that it has room for.
  [[nodiscard]] std::shared_ptr<void> enter_loading(c10::Device device);

 private:
  void resolve(c10::Device device, std::int64_t held_bytes);
  void measure_gaps(c10::Device device);
  /// Nothing comes back to the device unless the job `fits` it.
  void move(const JobSurvey& survey, bool fits) const;
  void lay_out_updates(const JobSurvey& survey);

  Budget limit_;
  Budget host_limit_;
  std::optional<c10::Device> device_;
  std::optional<std::int64_t> limit_bytes_;
  std::int64_t host_limit_bytes_ = 0;
  std::int64_t gap_bytes_ = 0;
  std::vector<std::shared_ptr<OptimizerCore>> optimizers_;
};

}  // namespace refleet::detail
