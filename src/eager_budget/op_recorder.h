// Records one op of a running step: tells the StorageTracker what it reads, writes and returns,
// adds it to the StepLog, and builds a RecordedOp if running it again would give the same results.
#pragma once

#include <ATen/core/stack.h>

#include <optional>
#include <span>
#include <vector>

#include "eager_budget/step_log.h"
#include "eager_budget/storage_tracker.h"
#include "interop/dispatch/op_info.h"

namespace refleet::detail {

/// Construct it before the op runs, then call finish() or fail().
class OpRecorder {
 public:
  /// With `is_recorded` false, as in backward, only writes are tracked. With `may_repeat` false the
  /// results are pinned.
  OpRecorder(StorageTracker& tracker, const c10::OperatorHandle& handle, const OpInfo& info,
             c10::DispatchKeySet keys, std::span<const c10::IValue> arguments, bool is_recorded,
             bool may_repeat);

  /// Where the op's random draws go. Null if it will not run again.
  DrawLog* draws() { return recorded_ && info_.may_use_rng ? &recorded_->draws : nullptr; }
  /// Returns whether it has added a call to the log. `packs` allows storing a dropout mask as bits.
  bool finish(std::span<const c10::IValue> results, StepLog& log, double seconds, bool packs);
  void fail();

 private:
  struct Access {
    TrackedStorage* tracked;
    /// The op may release its arguments.
    c10::Storage keep_alive;
    bool is_written = false;
  };

  void track_operands(std::span<const c10::IValue> arguments);
  [[nodiscard]] bool needs_copy(const Access& access) const;
  void record_call(c10::DispatchKeySet keys, std::span<const c10::IValue> arguments);
  void add_results(std::span<const c10::IValue> results, plan::NodeId call);
  void log_call(StepLog& log, double seconds) const;

  StorageTracker& tracker_;
  const c10::OperatorHandle& handle_;
  const OpInfo& info_;
  bool is_recorded_;
  /// The schema may not tell all that the op does, so data access hooks stay on while it runs.
  bool is_opaque_ = false;
  c10::SmallVector<Access, 6> accesses_;
  std::optional<RecordedOp> recorded_;
  std::vector<ValueId> made_;
  std::size_t shapes_ = 0;
};

}  // namespace refleet::detail
