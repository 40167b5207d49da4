// Turns a StepLog into what the user reads: a Report, or the message of a BudgetError.
#include <array>
#include <utility>

#include "base/format.h"
#include "base/sizes.h"
#include "eager_budget/plan_cache.h"
#include "eager_budget/step_log.h"
#include "report/plan_summary.h"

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

/// In the order of LiveReason.
constexpr std::array kLiveReasonTexts{"your code still refers to it", "it cannot be recomputed",
                                      "saved for backward", "backward is using it"};

class EagerSummary final : public PlanSummary {
 public:
  /// `peak` is one of the log's snapshots.
  EagerSummary(std::shared_ptr<const StepLog> log, const MemorySnapshot& peak)
      : log_(std::move(log)), peak_(peak) {}

  [[nodiscard]] bool is_measured() const override { return true; }

  [[nodiscard]] Tally recomputed(bool by_module) const override {
    Tally tally;
    for (std::size_t id = 0; const LoggedCall& call : log_->calls) {
      if (const double seconds = log_->trace.calls[id++].cost; call.repeats > 0) {
        const std::string name = call.packed_bytes > 0 ? "refleet::unpack_mask" : call.name;
        tally.add(by_module ? module_of(call) : name, call.repeats * seconds, call.repeats);
      }
    }
    return tally;
  }

  [[nodiscard]] Tally peak(bool by_module) const override {
    Tally tally;
    std::int64_t rest = peak_.bytes;
    for (const auto& [id, bytes, reason] : peak_.tensors) {
      // The op that has made it may have failed before it was logged.
      if (bytes > 0 && id < std::ssize(log_->calls)) {
        const LoggedCall& call = log_->calls[id];
        const char* why = kLiveReasonTexts[static_cast<std::size_t>(reason)];
        tally.add(by_module ? module_of(call) : format("the result of {}: {}", label_of(call), why),
                  static_cast<double>(bytes));
        rest -= bytes;
      }
    }
    if (rest > 0) {
      tally.add("gradients, and the running op's results and temporaries",
                static_cast<double>(rest));
    }
    return tally;
  }

  [[nodiscard]] Tally packed() const override {
    Tally tally;
    for (const LoggedCall& call : log_->calls) {
      if (call.packed_bytes > 0) {
        tally.add(module_of(call), static_cast<double>(call.packed_bytes));
      }
    }
    return tally;
  }

  [[nodiscard]] std::string peak_place() const override {
    return peak_.place.empty() ? "in the step" : peak_.place;
  }

  [[nodiscard]] Memory memory(bool of_plain_step) const override {
    const auto clock = [&](double seconds, double extra) {
      return of_plain_step ? seconds - extra : seconds;
    };
    const std::vector<StepLog::Sample>& samples = log_->samples;
    Memory memory;
    for (std::size_t at = 0; at < samples.size(); ++at) {
      const double end = at + 1 < samples.size()
                             ? clock(samples[at + 1].seconds, samples[at + 1].extra_seconds)
                             : clock(log_->seconds, log_->extra_seconds);
      memory.emplace_back(end - clock(samples[at].seconds, samples[at].extra_seconds),
                          of_plain_step ? samples[at].plain_bytes : samples[at].bytes);
    }
    return memory.empty() ? Memory{{log_->seconds, log_->peak_bytes}} : memory;
  }

  [[nodiscard]] Prediction predict(std::optional<std::int64_t> budget) const override {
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

 private:
  std::shared_ptr<const StepLog> log_;
  const MemorySnapshot& peak_;
};

std::string describe_tiling(const StepLog& log) {
  std::string text;
  for (const std::string& note : log.tiling_notes) {
    text += note + "\n";
  }
  return text;
}

}  // namespace

Report report_of_step(const std::shared_ptr<const StepLog>& log) {
  const auto summary = std::make_shared<EagerSummary>(log, log->at_peak);
  Report report{
      .budget_bytes = log->budget_bytes,
      .peak_bytes = log->peak_bytes,
      .plain_peak_bytes = log->plain_peak_bytes,
      .measured_peak_bytes = log->peak_bytes,
      .predicted_overhead = log->extra_seconds / (log->seconds - log->extra_seconds),
      .details = describe_recomputation(*summary) + describe_tiling(*log) + describe_peak(*summary),
      .plan = summary};
  for (const LoggedCall& call : log->calls) {
    report.recomputed_ops += call.repeats;
  }
  return report;
}

BudgetError overrun_error(const std::shared_ptr<const StepLog>& log) {
  // Another limit leads to other evictions, so the suggested budget gets a margin. The plain
  // step's peak needs none, since nothing is evicted there.
  constexpr double kSafePercent = 103;
  const std::int64_t budget = log->budget_bytes.value_or(0);
  const std::int64_t smallest = std::min(percent_of(log->peak_bytes, kSafePercent),
                                         std::max(log->plain_peak_bytes, log->peak_bytes));
  const bool hit_floor = log->at_floor.bytes > budget;
  return {format("the step could not keep the memory budget of {} ({} bytes): {}. It ran to its "
                 "end all the same, and fits {} ({} bytes); the plain step needs {}. Raise the "
                 "budget, shrink the batch, or let go of tensors sooner.{}\n{}{}",
                 format_bytes(budget), budget,
                 hit_floor ? "nothing more could be evicted" : "it would take far too long",
                 format_bytes(smallest), smallest, format_bytes(log->plain_peak_bytes),
                 log->is_exact ? " With exact=False, which lets rounding differ, large results of "
                                 "linear layers such as logits are computed in tiles."
                               : "",
                 describe_tiling(*log),
                 describe_peak(EagerSummary(log, hit_floor ? log->at_floor : log->at_peak))),
          smallest};
}

}  // namespace refleet::detail
