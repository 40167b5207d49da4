#include "eager_budget/evictor.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/format.h"
#include "plan/online_rule.h"

namespace refleet::detail {
namespace {

/// With more candidates, each choice prices only a share of them.
constexpr std::size_t kMostPriced = 192;
/// A census is taken anew once the peak has grown by this part.
constexpr std::int64_t kCensusDivisor = 64;

double seconds_since(Evictor::Clock::time_point start) {
  return std::chrono::duration<double>(Evictor::Clock::now() - start).count();
}

}  // namespace

Evictor::Evictor(StepLog& log, StorageTracker& ledger, MemoryMeter& meter,
                 const PlanCache& experience, const MemoryLimit& allowance)
    : log_(log),
      ledger_(ledger),
      meter_(meter),
      experience_(experience),
      allowance_(allowance),
      advice_(experience.advice_for({})) {}

void Evictor::note_level(std::int64_t bytes) {
  if (remaking_since_) {
    return;
  }
  op_peak_ = std::max(op_peak_, bytes);
  note_plain(bytes - ledger_.own_bytes());
  if (!log_.trace.events.empty()) {
    log_.trace.events.back().peak = std::max(log_.trace.events.back().peak, bytes);
  }
}

void Evictor::note_plain(std::int64_t bytes) {
  log_.plain_peak_bytes = std::max(log_.plain_peak_bytes, bytes);
  allowance_.note_plain_peak(bytes);
  if (!log_.moments.empty()) {
    log_.moments.back().plain_bytes = std::max(log_.moments.back().plain_bytes, bytes);
  }
}

void Evictor::note_live(std::int64_t bytes) {
  log_.peak_bytes = std::max(log_.peak_bytes, bytes);
  if (!log_.moments.empty()) {
    log_.moments.back().bytes = std::max(log_.moments.back().bytes, bytes);
  }
  if (bytes > log_.at_peak.bytes + (log_.at_peak.bytes / kCensusDivisor)) {
    log_.at_peak = snapshot(bytes);
  }
}

void Evictor::note_peak(std::int64_t bytes) {
  note_level(bytes + ledger_.dropped_bytes());
  note_live(bytes);
}

void Evictor::note_reuse(std::int64_t bytes) {
  note_plain(level() - ledger_.own_bytes() + bytes);
}

void Evictor::note_event(StorageTracker::Event::Kind kind, std::int32_t id) {
  // What a remake itself pins and frees is the plan's to foresee.
  const std::int64_t bytes = remaking_since_ ? log_.trace.events.back().bytes : level();
  log_.trace.events.push_back({.kind = kind, .id = id, .bytes = bytes, .peak = bytes});
  log_.moments.push_back({.seconds = seconds_since(start_),
                          .extra_seconds = log_.extra_seconds,
                          .bytes = meter_.live(),
                          .plain_bytes = bytes - ledger_.own_bytes()});
}

void Evictor::make_for(std::int64_t bytes, bool is_guess) {
  const auto fits = [&] { return bytes <= allowance_.limit() - meter_.live(); };
  if (!fits()) {
    ledger_.sweep(/*in_full=*/true);
  }
  const std::int64_t known_bytes = is_guess ? 0 : bytes;
  note_level(level() + known_bytes);
  while (!fits()) {
    TrackedStorage* slot = choose();
    if (slot == nullptr) {
      if (meter_.live() + known_bytes > allowance_.limit()) {
        log_.at_floor = snapshot(meter_.live() + known_bytes);
        allowance_.force(log_.at_floor.bytes);
      }
      break;
    }
    const bool is_planned = is_advised(*slot);
    if (ledger_.drop(*slot)) {
      ++log_.drops;
      log_.online_drops += is_planned ? 0 : 1;
    }
  }
  note_live(meter_.live() + known_bytes);
}

bool Evictor::is_advised(const TrackedStorage& slot) const {
  if (advice_ == nullptr || slot.value >= std::ssize(advice_->fates)) {
    return false;
  }
  const plan::EvictionChoice choice = advice_->fates[slot.value];
  return choice == plan::EvictionChoice::kEvictAlways ||
         (choice == plan::EvictionChoice::kEvictOnce && !slot.was_restored);
}

/// A plan only says what goes first. Nothing goes before its room is needed, so the plan also
/// serves smaller sizes, and the online rule does the rest at larger ones.
TrackedStorage* Evictor::choose() {
  const auto is_missed = [this](ValueId value) { return ledger_.is_missed(value); };
  const std::vector<TrackedStorage*>& idle = ledger_.idle();
  for (const bool only_advised : {true, false}) {
    TrackedStorage* best = nullptr;
    double best_price = 0;
    std::size_t priced = 0;
    for (std::size_t seen = 0; seen < idle.size() && priced < kMostPriced; ++seen) {
      TrackedStorage* slot = idle[next_sampled_++ % idle.size()];
      if (only_advised && (advice_ == nullptr || advice_->fates.empty())) {
        break;
      }
      if (slot->held.use_count() > 1 || (only_advised && !is_advised(*slot))) {
        continue;
      }
      const std::int64_t needed_at =
          slot->last_saved_at <= position_ ? slot->last_saved_at : slot->first_saved_at;
      const double price = plan::price_of_dropping(
          log_.trace, slot->value, std::abs(position_ - needed_at), is_missed, walker_);
      if (priced++ == 0 || price < best_price) {
        best = slot;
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
  MemorySnapshot found{.bytes = bytes, .place = op_name_.empty() ? "" : format("in {}", op_name_)};
  const auto node = torch::autograd::get_current_node();
  if (node) {
    found.place += format(" ({}{})", remaking_since_ ? "run again for " : "", node->name());
  }
  ledger_.for_each_live([&](const TrackedStorage& slot) {
    Holding holding = Holding::kSaved;
    if (slot.state == TrackedStorage::State::kInUse) {
      holding = node && slot.saves > 0 ? Holding::kNeededNow : Holding::kByCode;
    } else if (ledger_.is_kept(slot.value)) {
      holding = Holding::kCannotBeRemade;
    } else if (slot.held.use_count() > 1) {
      holding = Holding::kNeededNow;
    }
    found.holders.push_back(
        {.call = slot.made_by, .bytes = log_.trace.values[slot.value].bytes, .holding = holding});
  });
  return found;
}

void Evictor::begin_op(std::string_view name) {
  op_name_ = name;
  op_peak_ = 0;
}

void Evictor::follow() {
  position_ = std::ssize(log_.calls);
  if (advice_ != nullptr && !began_with(*advice_->log, log_.calls)) {
    advice_ = experience_.advice_for(log_.calls);
  }
  // A share of the plain peak need not wait for that peak, if this step is the last one over again.
  if (const auto& latest = experience_.latest();
      latest && began_with(*latest, log_.calls, /*in_size=*/true) && latest->is_repeat) {
    allowance_.borrow(latest->plain_peak_bytes);
  } else {
    allowance_.repay(log_.peak_bytes);
  }
}

void Evictor::reach(const TrackedStorage& slot) {
  position_ = slot.last_saved_at <= position_ ? slot.last_saved_at : position_;
  if (std::exchange(graph_task_, torch::autograd::get_current_graph_task_id()) != graph_task_) {
    position_ = slot.last_saved_at;
    repeats_ = 0;
  }
}

void Evictor::begin_remaking() {
  remaking_since_ = Clock::now();
}

void Evictor::end_remaking(std::int64_t calls) {
  log_.extra_seconds += seconds_since(*std::exchange(remaking_since_, std::nullopt));
  // Just above its floor, a step would make everything again for each node.
  repeats_ += calls;
  if (static_cast<double>(repeats_) >
      allowance_.most_repeats() * static_cast<double>(log_.calls.size())) {
    repeats_ -= repeats_ / 8;
    allowance_.force(allowance_.limit() + (allowance_.limit() / 4));
  }
}

bool Evictor::expects_pressure() const {
  return log_.drops > 0 || !experience_.latest() || experience_.latest()->drops > 0;
}

void Evictor::sum_up() {
  const auto& latest = experience_.latest();
  log_.is_repeat = latest && latest->calls.size() == log_.calls.size() &&
                   began_with(*latest, log_.calls, /*in_size=*/true);
  log_.seconds = seconds_since(start_);
  // An update or an evaluation saves nothing, and so cannot take less than it plainly does.
  const bool is_free =
      allowance_.budget() == kUnlimitedBytes || (allowance_.is_share() && !log_.has_saved);
  log_.budget_bytes = is_free ? std::nullopt : allowance_.budget();
  log_.final_limit = allowance_.limit();
}

}  // namespace refleet::detail
