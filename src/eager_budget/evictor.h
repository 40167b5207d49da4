// Keeps a running step within its allowance, and logs its memory.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>

#include "backend/memory_meter.h"
#include "eager_budget/memory_limit.h"
#include "eager_budget/plan_cache.h"
#include "eager_budget/storage_tracker.h"

namespace refleet::detail {

class Evictor {
 public:
  using Clock = std::chrono::steady_clock;

  /// It keeps references to all but the allowance.
  Evictor(StepLog& log, StorageTracker& ledger, MemoryMeter& meter, const PlanCache& experience,
          const MemoryLimit& allowance);

  /// Drops saved tensors until `bytes` more fit. If they cannot, the allowance gives way.
  void make_for(std::int64_t bytes, bool is_guess);
  /// For a meter that does not announce allocations.
  void note_peak(std::int64_t bytes);
  /// A peak that says nothing about the plain step's.
  void note_live(std::int64_t bytes);
  void note_event(StorageTracker::Event::Kind kind, std::int32_t id);
  /// The op's result has taken an operand's memory, where the plain step needs more.
  void note_reuse(std::int64_t bytes);

  void begin_op(std::string_view name);
  /// What the op held beyond what it left.
  [[nodiscard]] std::int64_t temporary_bytes() const { return op_peak_ - level(); }
  /// Call with each new call in the log.
  void follow();
  /// Backward has come this far.
  void reach(const TrackedStorage& slot);
  void begin_remaking();
  void end_remaking(std::int64_t calls);
  /// Whether it is likely that something will be dropped.
  [[nodiscard]] bool expects_pressure() const;
  [[nodiscard]] std::int64_t limit() const { return allowance_.limit(); }
  /// Completes the log as of now.
  void sum_up();

 private:
  /// What would be live with nothing dropped.
  [[nodiscard]] std::int64_t level() const { return meter_.live() + ledger_.dropped_bytes(); }
  void note_level(std::int64_t bytes);
  void note_plain(std::int64_t bytes);
  [[nodiscard]] bool is_advised(const TrackedStorage& slot) const;
  TrackedStorage* choose();
  [[nodiscard]] MemorySnapshot snapshot(std::int64_t bytes) const;

  StepLog& log_;
  StorageTracker& ledger_;
  MemoryMeter& meter_;
  const PlanCache& experience_;
  MemoryLimit allowance_;
  const CachedPlan* advice_;
  plan::Walker walker_;
  /// In calls: forward's end, or the place that backward has come to.
  std::int64_t position_ = 0;
  std::size_t next_sampled_ = 0;
  std::string op_name_;
  std::int64_t op_peak_ = 0;
  Clock::time_point start_ = Clock::now();
  std::optional<Clock::time_point> remaking_since_;
  /// Of the running backward.
  int graph_task_ = -1;
  std::int64_t repeats_ = 0;
};

}  // namespace refleet::detail
