#include "eager_budget/budget_core.h"

#include <refleet/errors.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "base/sizes.h"
#include "eager_budget/eager_summary.h"
#include "report/report_text.h"

namespace refleet::detail {
namespace {

/// Another limit leads to other choices, so the one that a step ended with gets some room on top.
constexpr double kSafePercent = 103;

}  // namespace

BudgetCore::BudgetCore(const Budget& budget) : rule_(rule_of(budget)) {}

std::optional<MemoryLimit> BudgetCore::limit_on(c10::Device device) const {
  // The plain peak is not known before the step has run, so a share follows the peak so far.
  if (rule_.kind == BudgetRule::Kind::kPercent) {
    return MemoryLimit::of_share(std::min(rule_.percent, 1e4) / 100);
  }
  const auto bytes = resolve_budget(rule_, 0, [&] { return available_memory(device); });
  if (bytes == kUnlimitedBytes) {
    return std::nullopt;
  }
  return bytes ? MemoryLimit::of_bytes(*bytes) : MemoryLimit::smallest();
}

void BudgetCore::on_overrun(const std::shared_ptr<const StepLog>& log, const FrontEnd& front_end) {
  const std::int64_t budget = log->budget_bytes.value_or(0);
  if (log->final_limit <= budget) {
    if (!std::exchange(has_warned_, true)) {
      front_end.warn(format(
          "a step took {} bytes, over its budget of {}: on this device an op's needs are known "
          "only once it has run at that size. Lower the budget by the difference.",
          log->peak_bytes, budget));
    }
    return;
  }
  const std::int64_t smallest = percent_of(log->peak_bytes, kSafePercent);
  const bool hit_floor = log->at_floor.bytes > budget;
  latest_error_.emplace(
      format("the step could not keep the memory budget of {} ({} bytes): {}. It ran to its "
             "end all the same, and fits {} ({} bytes); the plain step needs {}. Raise the "
             "budget, shrink the batch, or let go of tensors sooner.\n{}",
             format_bytes(budget), budget,
             hit_floor ? "nothing more could be dropped" : "it would take far too long",
             format_bytes(smallest), smallest, format_bytes(log->plain_peak_bytes),
             describe_peak(EagerSummary(log, hit_floor ? log->at_floor : log->at_peak))),
      smallest);
  throw BudgetError(*latest_error_);
}

void BudgetCore::rethrow_if_own(std::string_view message) const {
  if (latest_error_ && message.starts_with(latest_error_->what())) {
    throw BudgetError(*latest_error_);
  }
}

std::shared_ptr<void> BudgetCore::enter_forward(FrontEnd& front_end) {
  if (is_inside()) {
    return nullptr;
  }
  enter(front_end);
  return {nullptr, [this](void* /*nothing*/) {
            if (is_inside()) {
              leave(Leaving::kBeforeBackward);
            }
          }};
}

void BudgetCore::run(FrontEnd& front_end, const std::function<void()>& action) {
  if (is_inside()) {
    action();
    return;
  }
  enter(front_end);
  try {
    action();
  } catch (...) {
    leave(Leaving::kByError);
    throw;
  }
  leave(Leaving::kDone);
}

Report BudgetCore::report() const {
  const std::shared_ptr<const StepLog> log = latest();
  if (!log) {
    throw std::runtime_error("no step has run under the memory budget yet");
  }
  const auto summary = std::make_shared<EagerSummary>(log, log->at_peak);
  Report report{.budget_bytes = log->budget_bytes,
                .peak_bytes = log->peak_bytes,
                .plain_peak_bytes = log->plain_peak_bytes,
                .measured_peak_bytes = log->peak_bytes,
                .predicted_overhead = log->extra_seconds / (log->seconds - log->extra_seconds),
                .details = describe_recomputation(*summary) + describe_peak(*summary),
                .plan = summary};
  for (const LoggedCall& call : log->calls) {
    report.recomputed_ops += call.repeats;
  }
  return report;
}

}  // namespace refleet::detail
