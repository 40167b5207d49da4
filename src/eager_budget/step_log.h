// What one step under the eager budget has done, for the next step's plan and for the report.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/fixed_order.h"
#include "plan/trace.h"

namespace refleet::detail {

struct Origin {
  std::string module;
  std::string line;
};

struct LoggedCall {
  std::string name;
  /// Hashes: of the calls so far and their edges, of their sizes too, and of this call alone.
  std::size_t sequence = 0;
  std::size_t sizes = 0;
  std::size_t likeness = 0;
  /// Only for calls with large results.
  std::shared_ptr<const Origin> origin{};
  std::int64_t packed_bytes = 0;
  int repeats = 0;
};

/// Why a tensor is live.
enum class Holding : std::uint8_t { kByCode, kCannotBeRemade, kSaved, kNeededNow };

struct Holder {
  plan::NodeId call = 0;
  std::int64_t bytes = 0;
  Holding holding = Holding::kByCode;
};

/// What was live at one moment.
struct MemorySnapshot {
  std::int64_t bytes = 0;
  std::string place;
  std::vector<Holder> holders;
};

struct StepLog {
  /// One for each of the trace's events.
  struct Moment {
    double seconds = 0;
    /// Of `seconds`, those spent on remaking.
    double extra_seconds = 0;
    std::int64_t bytes = 0;
    std::int64_t plain_bytes = 0;
  };

  [[nodiscard]] std::size_t sequence() const { return calls.empty() ? 0 : calls.back().sequence; }
  [[nodiscard]] bool is_over_budget() const { return budget_bytes && peak_bytes > *budget_bytes; }

  plan::Trace trace;
  std::vector<LoggedCall> calls;
  std::vector<Moment> moments;
  /// Near the peak, and at the highest point where nothing more could be dropped.
  MemorySnapshot at_peak;
  MemorySnapshot at_floor;

  std::optional<std::int64_t> budget_bytes;
  std::int64_t final_limit = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t plain_peak_bytes = 0;
  double seconds = 0;
  double extra_seconds = 0;
  bool has_saved = false;
  /// It ran the calls of the step before it, on the same sizes.
  bool is_repeat = false;
  /// How many saved tensors it dropped, and how many of those no plan had chosen.
  std::int64_t drops = 0;
  std::int64_t online_drops = 0;
};

/// Holds for any step that repeats the calls of `log`, at whatever sizes.
struct CachedPlan {
  std::shared_ptr<const StepLog> log;
  /// Empty if no plan fits.
  std::vector<plan::EvictionChoice> fates;
};

}  // namespace refleet::detail
