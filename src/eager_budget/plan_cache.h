// What earlier steps have taught one eager budget.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "eager_budget/step_log.h"

namespace refleet::detail {

class PlanCache {
 public:
  /// Plans, if the step repeats a recent one's calls and had to drop tensors with no plan.
  void learn(std::shared_ptr<const StepLog> log);

  /// Null before the first step.
  [[nodiscard]] const std::shared_ptr<const StepLog>& latest() const { return latest_; }
  /// The latest plan for a step that has begun with these calls, or null.
  [[nodiscard]] const CachedPlan* advice_for(const std::vector<LoggedCall>& calls) const;

 private:
  std::shared_ptr<const StepLog> latest_;
  /// The latest first.
  std::vector<CachedPlan> plans_;
  std::vector<std::size_t> recent_sequences_;
};

/// Whether the step of `log` began with these calls. With `in_size`, also on the same sizes.
bool began_with(const StepLog& log, const std::vector<LoggedCall>& calls, bool in_size = false);

/// The best plan found for the logged step, in about the time of two such steps.
plan::EvictionPlan plan_evictions(const StepLog& log, std::int64_t budget);

}  // namespace refleet::detail
