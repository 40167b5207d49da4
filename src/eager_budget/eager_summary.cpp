#include "eager_budget/eager_summary.h"

#include "base/format.h"
#include "eager_budget/plan_cache.h"

namespace refleet::detail {
namespace {

std::string module_of(const LoggedCall& call) {
  return module_label(call.origin ? call.origin->module : "");
}

std::string label_of(const LoggedCall& call) {
  const bool has_line = call.origin && !call.origin->line.empty();
  const bool has_module = call.origin && !call.origin->module.empty();
  return has_line || has_module
             ? format("{} ({})", call.name, has_line ? call.origin->line : call.origin->module)
             : call.name;
}

const char* reason_for(Holding holding) {
  switch (holding) {
    case Holding::kByCode:
      return "your code still refers to it";
    case Holding::kCannotBeRemade:
      return "it cannot be made again";
    case Holding::kNeededNow:
      return "backward is using it";
    case Holding::kSaved:
      break;
  }
  return "saved for backward";
}

}  // namespace

Tally EagerSummary::recomputed(bool by_module) const {
  Tally tally;
  for (std::size_t id = 0; const LoggedCall& call : log_->calls) {
    if (const double seconds = log_->trace.calls[id++].cost; call.repeats > 0) {
      const std::string name = call.packed_bytes > 0 ? "refleet::unpack_mask" : call.name;
      tally.add(by_module ? module_of(call) : name, call.repeats * seconds, call.repeats);
    }
  }
  return tally;
}

Tally EagerSummary::peak(bool by_module) const {
  Tally tally;
  std::int64_t rest = census_.bytes;
  for (const auto& [id, bytes, holding] : census_.holders) {
    // The op that has made it may have failed before it was logged.
    if (bytes > 0 && id < std::ssize(log_->calls)) {
      const LoggedCall& call = log_->calls[id];
      tally.add(by_module ? module_of(call)
                          : format("the result of {}: {}", label_of(call), reason_for(holding)),
                static_cast<double>(bytes));
      rest -= bytes;
    }
  }
  if (rest > 0) {
    tally.add("gradients, and the running op's results and temporaries", static_cast<double>(rest));
  }
  return tally;
}

Tally EagerSummary::packed() const {
  Tally tally;
  for (const LoggedCall& call : log_->calls) {
    if (call.packed_bytes > 0) {
      tally.add(module_of(call), static_cast<double>(call.packed_bytes));
    }
  }
  return tally;
}

std::string EagerSummary::peak_place() const {
  return census_.place.empty() ? "in the step" : census_.place;
}

PlanSummary::Memory EagerSummary::memory(bool of_plain_step) const {
  const auto clock = [&](double seconds, double extra) {
    return of_plain_step ? seconds - extra : seconds;
  };
  const std::vector<StepLog::Moment>& moments = log_->moments;
  Memory memory;
  for (std::size_t at = 0; at < moments.size(); ++at) {
    const double end = at + 1 < moments.size()
                           ? clock(moments[at + 1].seconds, moments[at + 1].extra_seconds)
                           : clock(log_->seconds, log_->extra_seconds);
    memory.emplace_back(end - clock(moments[at].seconds, moments[at].extra_seconds),
                        of_plain_step ? moments[at].plain_bytes : moments[at].bytes);
  }
  return memory.empty() ? Memory{{log_->seconds, log_->peak_bytes}} : memory;
}

PlanSummary::Outlook EagerSummary::foresee(std::optional<std::int64_t> budget) const {
  if (log_->calls.empty()) {
    return {.peak_bytes = log_->peak_bytes};
  }
  const double plain_seconds = log_->seconds - log_->extra_seconds;
  plan::EvictionPlan plan = plan_evictions(*log_, budget.value_or(0));
  while (!budget && plan.cost > plain_seconds) {
    plan = plan_evictions(*log_, plan.peak + (plan.peak / 8));
  }
  return {.peak_bytes = plan.peak, .time_ratio = 1 + (plan.cost / plain_seconds)};
}

}  // namespace refleet::detail
