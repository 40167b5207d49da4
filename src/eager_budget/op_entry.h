// Enters the ops that a step runs into its ledger and its log.
#pragma once

#include <ATen/core/stack.h>

#include <optional>
#include <span>
#include <vector>

#include "eager_budget/step_log.h"
#include "eager_budget/storage_tracker.h"
#include "interop/dispatch/op_info.h"

namespace refleet::detail {

/// One op: made before it runs, then finish() or fail().
class OpEntry {
 public:
  /// With `is_recorded` false, as in backward, only its writes matter. With `may_repeat` false its
  /// results are kept.
  OpEntry(StorageTracker& ledger, const c10::OperatorHandle& handle, const OpInfo& traits,
          c10::DispatchKeySet keys, std::span<const c10::IValue> arguments, bool is_recorded,
          bool may_repeat);

  /// Returns whether it has added a call to the log.
  bool finish(std::span<const c10::IValue> results, StepLog& log, double seconds, bool packs);
  void fail();

 private:
  struct Met {
    TrackedStorage* slot;
    /// The op may drop its arguments.
    c10::Storage pinned;
    bool is_written = false;
  };

  void meet_operands(std::span<const c10::IValue> arguments);
  [[nodiscard]] bool needs_copy(const Met& met) const;
  void describe(c10::DispatchKeySet keys, std::span<const c10::IValue> arguments);
  void add_results(std::span<const c10::IValue> results, plan::NodeId call);
  void log_call(StepLog& log, double seconds) const;

  StorageTracker& ledger_;
  const c10::OperatorHandle& handle_;
  const OpInfo& traits_;
  bool is_recorded_;
  /// Its schema may not tell all that it does, so tripwires stay armed.
  bool is_opaque_ = false;
  c10::SmallVector<Met, 6> met_;
  std::optional<RecordedOp> recipe_;
  std::vector<ValueId> made_;
  std::size_t shapes_ = 0;
};

}  // namespace refleet::detail
