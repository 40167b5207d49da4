#include "eager_budget/evictor.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/format.h"
#include "plan/eviction.h"

namespace refleet::detail {
namespace {

/// With more candidates, each choice prices only a share of them.
constexpr std::size_t kMostPriced = 192;
/// A new snapshot is taken once the peak has grown by this fraction.
constexpr std::int64_t kSnapshotDivisor = 64;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void Evictor::note_unevicted(std::int64_t bytes) {
  if (rematerializing_since_) {
    return;
  }
  op_peak_ = std::max(op_peak_, bytes);
  note_plain(bytes - tracker_.overhead_bytes());
  if (!log_.trace.events.empty()) {
    log_.trace.events.back().peak = std::max(log_.trace.events.back().peak, bytes);
  }
}

void Evictor::note_plain(std::int64_t bytes) {
  if (runs_unrecorded_) {
    return;
  }
  bytes += deferred_bytes_;
  log_.plain_peak_bytes = std::max(log_.plain_peak_bytes, bytes);
  limit_.note_plain_peak(bytes);
  if (!log_.samples.empty()) {
    log_.samples.back().plain_bytes = std::max(log_.samples.back().plain_bytes, bytes);
  }
}

void Evictor::note_live(std::int64_t bytes) {
  log_.peak_bytes = std::max(log_.peak_bytes, bytes);
  if (!log_.samples.empty()) {
    log_.samples.back().bytes = std::max(log_.samples.back().bytes, bytes);
  }
  if (bytes > log_.at_peak.bytes + (log_.at_peak.bytes / kSnapshotDivisor)) {
    log_.at_peak = snapshot(bytes);
  }
}

double Evictor::run_estimated(const AllocationEstimator::Call& call, std::int64_t result_bytes,
                              c10::function_ref<void()> kernel) {
  evict_for(std::max(result_bytes, estimator_.estimate(call)), /*is_estimate=*/true);
  // Start a new peak, so that what has been evicted or freed since does not count for this op.
  note_live(meter_.take_recent_peak());
  const std::int64_t before = meter_.live();
  kernel();
  const std::int64_t peak = meter_.take_recent_peak();
  note_unevicted(peak + tracker_.evicted_bytes());
  note_live(peak);
  estimator_.note(call, peak - before);
  return call.cost(peak - before);
}

void Evictor::run_unrecorded(std::int64_t bytes, c10::function_ref<void()> work) {
  const auto restore = c10::make_scope_exit(
      [this, was = std::exchange(runs_unrecorded_, true)] { runs_unrecorded_ = was; });
  begin_op("the deferred ops");
  evict_for(bytes, /*is_estimate=*/true);
  // The CPU's allocator announces each block, and so has the peak noted.
  if (is_on_cpu_) {
    work();
    return;
  }
  note_live(meter_.take_recent_peak());
  work();
  const std::int64_t peak = meter_.take_recent_peak();
  note_unevicted(peak + tracker_.evicted_bytes());
  note_live(peak);
}

void Evictor::note_deferred_bytes(std::int64_t bytes) {
  if (std::exchange(deferred_bytes_, bytes) < bytes) {
    note_plain(unevicted_bytes() - tracker_.overhead_bytes());
  }
}

std::int64_t Evictor::spare_bytes() {
  tracker_.sweep(/*in_full=*/true);
  std::int64_t bytes = limit_.bytes() - meter_.live();
  for (const TrackedStorage* tracked : tracker_.idle()) {
    bytes += log_.trace.values[tracked->value].bytes;
  }
  return bytes;
}

void Evictor::note_reuse(std::int64_t bytes) {
  note_plain(unevicted_bytes() - tracker_.overhead_bytes() + bytes);
}

void Evictor::note_event(StorageTracker::Event::Kind kind, std::int32_t id) {
  // The planner simulates what a rematerialization holds and frees, so the trace leaves that out.
  const std::int64_t bytes =
      rematerializing_since_ ? log_.trace.events.back().bytes : unevicted_bytes();
  log_.trace.events.push_back({.kind = kind, .id = id, .bytes = bytes, .peak = bytes});
  log_.samples.push_back({.seconds = seconds_since(start_),
                          .extra_seconds = log_.extra_seconds,
                          .bytes = meter_.live(),
                          .plain_bytes = bytes - tracker_.overhead_bytes() + deferred_bytes_});
}

void Evictor::evict_for(std::int64_t bytes, bool is_estimate) {
  const auto fits = [&] { return bytes <= limit_.bytes() - meter_.live(); };
  if (!fits()) {
    tracker_.sweep(/*in_full=*/true);
  }
  const std::int64_t known_bytes = is_estimate ? 0 : bytes;
  note_unevicted(unevicted_bytes() + known_bytes);
  while (!fits()) {
    TrackedStorage* tracked = choose();
    if (tracked == nullptr) {
      if (meter_.live() + known_bytes > limit_.bytes()) {
        log_.at_floor = snapshot(meter_.live() + known_bytes);
        limit_.raise_to(log_.at_floor.bytes);
      }
      break;
    }
    const bool was_planned = is_planned(*tracked);
    if (tracker_.evict(*tracked)) {
      ++log_.evictions;
      log_.unplanned_evictions += was_planned ? 0 : 1;
    }
  }
  note_live(meter_.live() + known_bytes);
}

bool Evictor::is_planned(const TrackedStorage& tracked) const {
  if (plan_ == nullptr || tracked.value >= std::ssize(plan_->choices)) {
    return false;
  }
  const plan::EvictionChoice choice = plan_->choices[tracked.value];
  return choice == plan::EvictionChoice::kEvictAlways ||
         (choice == plan::EvictionChoice::kEvictOnce && !tracked.was_restored);
}

/// A plan only says what to evict first. Nothing is evicted before its memory is needed, so the
/// plan also serves smaller sizes, and the greedy rule does the rest at larger ones.
TrackedStorage* Evictor::choose() {
  const auto is_missing = [this](ValueId value) { return tracker_.is_missing(value); };
  const std::vector<TrackedStorage*>& idle = tracker_.idle();
  for (const bool only_planned : {true, false}) {
    TrackedStorage* best = nullptr;
    double best_price = 0;
    std::size_t priced = 0;
    for (std::size_t seen = 0; seen < idle.size() && priced < kMostPriced; ++seen) {
      TrackedStorage* tracked = idle[next_sampled_++ % idle.size()];
      if (only_planned && (plan_ == nullptr || plan_->choices.empty())) {
        break;
      }
      if (tracked->held.use_count() > 1 || (only_planned && !is_planned(*tracked))) {
        continue;
      }
      const std::int64_t needed_at =
          tracked->last_saved_at <= position_ ? tracked->last_saved_at : tracked->first_saved_at;
      const double price = plan::eviction_score(
          log_.trace, tracked->value, std::abs(position_ - needed_at), is_missing, walker_);
      if (priced++ == 0 || price < best_price) {
        best = tracked;
        best_price = price;
      }
    }
    if (best != nullptr) {
      return best;
    }
  }
  return nullptr;
}

MemorySnapshot Evictor::snapshot(std::int64_t bytes) const {
  MemorySnapshot live{.bytes = bytes, .place = op_name_.empty() ? "" : format("in {}", op_name_)};
  const auto node = torch::autograd::get_current_node();
  if (node) {
    live.place += format(" ({}{})", rematerializing_since_ ? "run again for " : "", node->name());
  }
  tracker_.for_each_live([&](const TrackedStorage& tracked) {
    LiveReason reason = LiveReason::kSaved;
    if (tracked.state == TrackedStorage::State::kInUse) {
      reason = node && tracked.saves > 0 ? LiveReason::kNeededNow : LiveReason::kReferenced;
    } else if (tracker_.is_pinned(tracked.value)) {
      reason = LiveReason::kPinned;
    } else if (tracked.held.use_count() > 1) {
      reason = LiveReason::kNeededNow;
    }
    live.tensors.push_back({.call = tracked.made_by,
                            .bytes = log_.trace.values[tracked.value].bytes,
                            .reason = reason});
  });
  return live;
}

void Evictor::begin_op(std::string_view name) {
  op_name_ = name;
  op_peak_ = 0;
}

void Evictor::match_earlier_steps() {
  position_ = std::ssize(log_.calls);
  if (plan_ != nullptr && !began_with(*plan_->log, log_.calls)) {
    plan_ = plan_cache_.plan_for(log_.calls);
  }
  // If this step repeats the last one, its plain peak is known before it is reached.
  if (const auto& latest = plan_cache_.latest();
      latest && began_with(*latest, log_.calls, /*in_size=*/true) && latest->is_repeat) {
    limit_.predict_plain_peak(latest->plain_peak_bytes);
  } else {
    limit_.cancel_prediction(log_.peak_bytes);
  }
}

void Evictor::note_unpack(const TrackedStorage& tracked) {
  position_ = tracked.last_saved_at <= position_ ? tracked.last_saved_at : position_;
  if (std::exchange(graph_task_, torch::autograd::get_current_graph_task_id()) != graph_task_) {
    position_ = tracked.last_saved_at;
    repeats_ = 0;
  }
}

void Evictor::end_rematerializing(std::int64_t calls) {
  log_.extra_seconds += seconds_since(*std::exchange(rematerializing_since_, std::nullopt));
  // With barely enough memory, a step would recompute everything for each backward node.
  repeats_ += calls;
  if (static_cast<double>(repeats_) >
      limit_.most_repeats() * static_cast<double>(log_.calls.size())) {
    repeats_ -= repeats_ / 8;
    limit_.raise_to(limit_.bytes() + (limit_.bytes() / 4));
  }
}

bool Evictor::expects_evictions() const {
  return log_.evictions > 0 || !plan_cache_.latest() || plan_cache_.latest()->evictions > 0;
}

void Evictor::update_totals() {
  const auto& latest = plan_cache_.latest();
  log_.is_repeat = latest && latest->calls.size() == log_.calls.size() &&
                   began_with(*latest, log_.calls, /*in_size=*/true);
  log_.seconds = seconds_since(start_);
  // An update or an evaluation saves nothing, and so cannot take less than it plainly does.
  const bool is_free = limit_.budget() == kUnlimitedBytes || (limit_.is_share() && !log_.has_saved);
  log_.budget_bytes = is_free ? std::nullopt : limit_.budget();
  log_.final_limit = limit_.bytes();
}

}  // namespace refleet::detail
