#include "eager_budget/plan_cache.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace refleet::detail {
namespace {

constexpr std::size_t kMostPlans = 4;
constexpr std::size_t kMostRecentSequences = 4;
constexpr double kWorkPerSecond = 4e8;
constexpr double kLeastWork = 2e7;
/// A plan is made anew only for a step that is this much larger than its own.
constexpr double kOutgrownAt = 1.03;

}  // namespace

bool began_with(const StepLog& log, const std::vector<LoggedCall>& calls, bool in_size) {
  if (calls.empty() || calls.size() > log.calls.size()) {
    return calls.empty();
  }
  const LoggedCall& then = log.calls[calls.size() - 1];
  return then.sequence == calls.back().sequence && (!in_size || then.sizes == calls.back().sizes);
}

plan::EvictionPlan plan_evictions(const StepLog& log, std::int64_t budget) {
  // Each call was timed once, so those that look alike share the best of their times.
  plan::Trace trace = log.trace;
  std::unordered_map<std::size_t, double> best;
  for (std::size_t call = 0; call < log.calls.size(); ++call) {
    double& cost =
        best.try_emplace(log.calls[call].signature, trace.calls[call].cost).first->second;
    cost = std::min(cost, trace.calls[call].cost);
  }
  for (std::size_t call = 0; call < log.calls.size(); ++call) {
    trace.calls[call].cost = best[log.calls[call].signature];
  }
  return plan::choose_evictions(
      trace, budget, static_cast<std::int64_t>(std::max(kWorkPerSecond * log.seconds, kLeastWork)));
}

const CachedPlan* PlanCache::plan_for(const std::vector<LoggedCall>& calls) const {
  const auto found = std::ranges::find_if(
      plans_, [&](const CachedPlan& cached) { return began_with(*cached.log, calls); });
  return found == plans_.end() ? nullptr : &*found;
}

void PlanCache::learn(std::shared_ptr<const StepLog> log) {
  latest_ = std::move(log);
  const std::size_t sequence = latest_->sequence();
  const bool repeats = std::erase(recent_sequences_, sequence) > 0;
  recent_sequences_.insert(recent_sequences_.begin(), sequence);
  recent_sequences_.resize(std::min(recent_sequences_.size(), kMostRecentSequences));
  if (!repeats || latest_->unplanned_evictions == 0 || latest_->is_over_budget()) {
    return;
  }
  const auto known = std::ranges::find(
      plans_, sequence, [](const CachedPlan& cached) { return cached.log->sequence(); });
  if (known != plans_.end()) {
    if (static_cast<double>(latest_->plain_peak_bytes) <
        kOutgrownAt * static_cast<double>(known->log->plain_peak_bytes)) {
      return;
    }
    plans_.erase(known);
  }
  plan::EvictionPlan plan = plan_evictions(*latest_, latest_->final_limit);
  if (plan.peak > latest_->final_limit) {
    plan.choices.clear();
  }
  plans_.insert(plans_.begin(), {.log = latest_, .choices = std::move(plan.choices)});
  plans_.resize(std::min(plans_.size(), kMostPlans));
}

}  // namespace refleet::detail
