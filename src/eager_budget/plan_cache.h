// Eviction plans from an eager budget's earlier steps. A first step can only evict greedily. When
// its ops come again, a search over their trace finds a cheaper set of tensors to evict.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "eager_budget/step_log.h"
#include "plan/eviction.h"

namespace refleet::detail {

/// A plan for any step that repeats the calls of `log`, at whatever sizes.
struct CachedPlan {
  std::shared_ptr<const StepLog> log;
  /// By value. Empty if no plan fits.
  std::vector<plan::EvictionChoice> choices;
};

class PlanCache {
 public:
  /// Takes a finished step. Plans for it if it repeats a recent one and had unplanned evictions.
  void learn(std::shared_ptr<const StepLog> log);

  /// The log of the latest step, or null before the first.
  [[nodiscard]] const std::shared_ptr<const StepLog>& latest() const { return latest_; }
  /// The latest plan for a step that has begun with these calls, or null.
  [[nodiscard]] const CachedPlan* plan_for(const std::vector<LoggedCall>& calls) const;

 private:
  std::shared_ptr<const StepLog> latest_;
  /// Both lists have the latest first.
  std::vector<CachedPlan> plans_;
  std::vector<std::size_t> recent_sequences_;
};

/// Whether the step of `log` began with these calls. With `in_size`, also on the same sizes.
bool began_with(const StepLog& log, const std::vector<LoggedCall>& calls, bool in_size = false);

/// The best plan found for the logged step, in about the time of two such steps.
plan::EvictionPlan plan_evictions(const StepLog& log, std::int64_t budget);

}  // namespace refleet::detail
