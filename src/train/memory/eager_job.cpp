#include "train/memory/eager_job.h"

#include <algorithm>
#include <utility>

#include "base/sizes.h"
#include "train/memory/job_report.h"
#include "train/optimizer_core.h"

namespace refleet::detail {
namespace {

/// No plan places an eager step's blocks, so they get only this share of the room.
constexpr double kEagerPercentOfRoom = 80;
/// State goes to the host to leave a step this part of its plain peak, but at most this part of
/// the limit.
constexpr std::int64_t kPlainPerWantedByte = 4;
constexpr std::int64_t kLimitPerWantedByte = 3;
constexpr std::int64_t kLimitPerFirstWantedByte = 8;

std::int64_t room_for_eager(std::int64_t bytes) {
  return percent_of(bytes, 100 * 100 / kEagerPercentOfRoom);
}

}  // namespace

JobSurvey EagerJob::survey(const std::vector<at::Tensor>& tensors) const {
  JobSurvey survey = job_->survey({.of_models = tensors}, /*updates_in_backward=*/false);
  // Eager ops would read a weight on the host at the link's speed.
  for (Holding& holding : survey.holdings) {
    holding.may_move =
        holding.may_move && holding.part <= Holding::Part::kGradient && !holding.is_made_by_step;
  }
  return survey;
}

void EagerJob::prepare_update(const std::vector<at::Tensor>& model_tensors) {
  JobSurvey found = survey(model_tensors);
  if (!has_fitted_) {
    found.prefer_device();
  }
  const std::int64_t limit = job_->limit_bytes();
  const std::int64_t for_step =
      plain_peak_bytes_ == 0
          ? limit / kLimitPerFirstWantedByte
          : std::min(plain_peak_bytes_ / kPlainPerWantedByte, limit / kLimitPerWantedByte);
  const auto make_room = [&] { return job_->make_room(found, for_step, room_for_eager); };
  make_room();
  const bool fits =
      job_->room(found) > room_for_eager(least_update_bytes(found, job_->optimizers()));
  // Moving a tensor may leave a gap in its segment, and then more must follow.
  for (bool has_moved = fits; has_moved; has_moved = make_room()) {
    for (Holding& holding : found.holdings) {
      // A whole update goes past the core, and would free no blocks reserved for its state.
      holding.expected.resize(holding.belongs_on_host ? holding.expected.size() : 0);
    }
    if (job_->apply(found)) {
      found = survey(model_tensors);
    }
    has_fitted_ = true;
  }
  new_gradient_bytes_ = 0;
  for (const Holding& holding : found.holdings) {
    new_gradient_bytes_ += holding.is_made_by_step ? holding.bytes - holding.device_bytes : 0;
  }
  latest_ = std::move(found).without_storages();
  if (!fits) {
    const std::int64_t least =
        std::max(least_update_bytes(latest_, job_->optimizers()),
                 latest_.bytes(/*on_host=*/false) / kLimitPerFirstWantedByte);
    throw job_too_large(summary(new_gradient_bytes_ + least), latest_, /*is_compiled=*/false,
                        "The step's own need is a guess, since it has not run.");
  }
}

void EagerJob::remove_optimizer(const OptimizerCore* optimizer) {
  std::erase_if(latest_.holdings, [&](const Holding& own) { return own.optimizer == optimizer; });
  job_->remove_optimizer(optimizer);
}

std::int64_t EagerJob::next_budget(const FrontEnd& front_end, std::int64_t plain_peak_bytes) {
  plain_peak_bytes_ = std::max(plain_peak_bytes_, plain_peak_bytes);
  const std::vector<at::Tensor> tensors = front_end.model_tensors();
  prepare_update(tensors);
  old_gradients_.clear();
  for (const at::Tensor& tensor : tensors) {
    if (latest_.device.is_cpu() && tensor.is_leaf() && tensor.grad().defined() &&
        unusual_kind(tensor.grad()) == nullptr) {
      old_gradients_.emplace_back(tensor.grad().storage().getWeakStorageImpl(),
                                  tensor.grad().nbytes());
    }
  }
  return new_gradient_bytes_ +
         percent_of(std::max<std::int64_t>(job_->room(latest_), 1), kEagerPercentOfRoom);
}

std::int64_t EagerJob::take_freed_bytes() {
  std::int64_t freed = 0;
  for (const auto& [storage, bytes] : std::exchange(old_gradients_, {})) {
    freed += storage.expired() ? bytes : 0;
  }
  new_gradient_bytes_ += freed;
  return freed;
}

JobSummary EagerJob::summary(std::int64_t peak_bytes) const {
  const std::int64_t peak =
      std::max(peak_bytes - new_gradient_bytes_, least_update_bytes(latest_, job_->optimizers()));
  return summarize_job(*job_, latest_, {.peak = peak, .slack = room_for_eager(peak) - peak},
                       /*updates_in_backward=*/false);
}

BudgetError EagerJob::explained(const BudgetError& overrun) const {
  return job_too_large(summary(overrun.smallest_bytes), latest_, /*is_compiled=*/false,
                       format("In what the limit leaves it, {}", overrun.what()));
}

void EagerJob::complete(Report& report) const {
  add_to_report(summary(report.peak_bytes), report);
}

}  // namespace refleet::detail
