// A memory limit for code that runs as it is written. Optimizer state and merged gradients can go
// to the host, and the update runs in groups. The eager budget gets the room that is left.
#pragma once

#include <memory>
#include <utility>

#include "eager_budget/budget_source.h"
#include "interop/tensor/storages.h"
#include "report/job_summary.h"
#include "train/memory/job_memory.h"

namespace refleet::detail {

/// For one thread at a time.
class EagerJob final : public BudgetSource {
 public:
  explicit EagerJob(std::shared_ptr<JobMemory> job) : job_(std::move(job)) {}

  void add_optimizer(std::shared_ptr<OptimizerCore> optimizer) {
    job_->add_optimizer(std::move(optimizer));
  }
  void remove_optimizer(const OptimizerCore* optimizer);
  [[nodiscard]] std::shared_ptr<void> enter_loading(c10::Device device) const {
    return job_->enter_loading(device);
  }
  /// Lays out the job. A step does so as it begins, so only an optimizer that was added since needs
  /// the call. Throws BudgetError.
  void prepare_update(const std::vector<at::Tensor>& model_tensors);

  std::int64_t next_budget(const FrontEnd& front_end, std::int64_t plain_peak_bytes) override;
  std::int64_t take_freed_bytes() override;
  [[nodiscard]] BudgetError explained(const BudgetError& overrun) const override;
  void complete(Report& report) const override;

 private:
  [[nodiscard]] JobSurvey survey(const std::vector<at::Tensor>& tensors) const;
  /// The latest survey's, for a step that adds this much.
  [[nodiscard]] JobSummary summary(std::int64_t peak_bytes) const;

  std::shared_ptr<JobMemory> job_;
  std::int64_t plain_peak_bytes_ = 0;
  /// It holds no storages.
  JobSurvey latest_;
  /// The gradients that the latest step had yet to make.
  std::int64_t new_gradient_bytes_ = 0;
  /// On the CPU, those that it began with, and their sizes. A loop may clear them after forward.
  std::vector<std::pair<WeakStorage, std::int64_t>> old_gradients_;
  bool has_fitted_ = false;
};

}  // namespace refleet::detail
