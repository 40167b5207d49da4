// What one step under the eager budget has done, for the next step's plan and for the report.
#pragma once

#include <refleet/errors.h>
#include <refleet/report.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/trace.h"

namespace refleet::detail {

/// Where the user's code made a call.
struct Origin {
  std::string module;
  std::string line;
};

/// An op that made or wrote a tensor. It has the same index as its entry in the trace.
struct LoggedCall {
  std::string name;
  /// Hashes, to match this call with an earlier step's: of the ops so far and the values that they
  /// made, of the sizes so far, and of this op and its sizes alone.
  std::size_t sequence = 0;
  std::size_t sizes = 0;
  std::size_t signature = 0;
  /// Set only for calls with large results.
  std::shared_ptr<const Origin> origin{};
  std::int64_t packed_bytes = 0;
  int repeats = 0;
};

/// Why a tensor is live.
enum class LiveReason : std::uint8_t { kReferenced, kPinned, kSaved, kNeededNow };

struct LiveTensor {
  plan::NodeId call = 0;
  std::int64_t bytes = 0;
  LiveReason reason = LiveReason::kReferenced;
};

/// The tensors that were live at one moment, and the op that was running.
struct MemorySnapshot {
  std::int64_t bytes = 0;
  std::string place;
  std::vector<LiveTensor> tensors;
};

struct StepLog {
  /// Time and memory at one of the trace's events. "Plain" means with no budget.
  struct Sample {
    double seconds = 0;
    /// The part of `seconds` that rematerialization took.
    double extra_seconds = 0;
    std::int64_t bytes = 0;
    std::int64_t plain_bytes = 0;
  };

  [[nodiscard]] std::size_t sequence() const { return calls.empty() ? 0 : calls.back().sequence; }
  [[nodiscard]] bool is_over_budget() const { return budget_bytes && peak_bytes > *budget_bytes; }

  plan::Trace trace;
  std::vector<LoggedCall> calls;
  std::vector<Sample> samples;
  /// Taken near the peak, and at the highest point where nothing more could be evicted.
  MemorySnapshot at_peak;
  MemorySnapshot at_floor;

  /// Sentences on the deferred tensors: which were tiled, and why others were not.
  std::vector<std::string> tiling_notes;

  std::optional<std::int64_t> budget_bytes;
  std::int64_t final_limit = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t plain_peak_bytes = 0;
  double seconds = 0;
  double extra_seconds = 0;
  bool has_saved = false;
  bool is_exact = true;
  /// The step ran the same calls as the one before it, on the same sizes.
  bool is_repeat = false;
  /// How many saved tensors the step evicted, and how many of those no plan had chosen.
  std::int64_t evictions = 0;
  std::int64_t unplanned_evictions = 0;
};

Report report_of_step(const std::shared_ptr<const StepLog>& log);
/// For a step that had to raise its limit above its budget. Names a budget that would work.
BudgetError overrun_error(const std::shared_ptr<const StepLog>& log);

}  // namespace refleet::detail
