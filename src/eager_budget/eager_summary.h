#pragma once

#include <memory>
#include <utility>

#include "eager_budget/step_log.h"
#include "report/plan_summary.h"

namespace refleet::detail {

class EagerSummary final : public PlanSummary {
 public:
  /// `census` is one of the log's, and stands for the peak.
  EagerSummary(std::shared_ptr<const StepLog> log, const MemorySnapshot& snapshot)
      : log_(std::move(log)), census_(snapshot) {}

  [[nodiscard]] Tally recomputed(bool by_module) const override;
  [[nodiscard]] Tally peak(bool by_module) const override;
  [[nodiscard]] Tally packed() const override;
  [[nodiscard]] std::string peak_place() const override;
  [[nodiscard]] Memory memory(bool of_plain_step) const override;
  [[nodiscard]] Outlook foresee(std::optional<std::int64_t> budget) const override;

 private:
  std::shared_ptr<const StepLog> log_;
  const MemorySnapshot& census_;
};

}  // namespace refleet::detail
