#include "plan/eviction.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "plan/random.h"

namespace refleet::detail::plan {
namespace {

using Kind = Trace::Event::Kind;

constexpr int kEvictionRounds = 80;
constexpr std::int64_t kMaxMovesPerValue = 120;
/// The starting temperature in mean call costs, and the last temperature divided by the first.
constexpr double kEvictionTemperature = 0.15;
constexpr double kEvictionCooling = 0.03;
/// At first, an overflow as large as all evictable values costs this share of all the calls.
constexpr double kFirstEvictionPenalty = 0.02;
constexpr double kPenaltyRise = 1.4;
constexpr double kPenaltyFall = 1.15;
/// The weight of the mean overflow, so that lowering one of several equal peaks counts.
constexpr double kAreaWeight = 3;

struct Outcome {
  Bytes peak = 0;
  double cost = 0;
  double overflow_area = 0;
};

/// Replays a trace under given eviction choices, and measures its peak and its extra cost.
class TraceSimulator {
 public:
  TraceSimulator(const Trace& trace, Bytes budget)
      : trace_(trace), budget_(budget), last_reader_(trace.values.size()) {}

  Outcome run(const std::vector<EvictionChoice>& choices) {
    outcome_ = {};
    evicted_bytes_ = 0;
    states_.assign(trace_.values.size(), State::kGone);
    work_ += std::ssize(trace_.events);
    for (const Trace::Event& event : trace_.events) {
      apply(event, choices);
      record_bytes(event.peak - evicted_bytes_);
    }
    return outcome_;
  }

  [[nodiscard]] std::int64_t work() const { return work_; }

 private:
  enum class State : std::uint8_t { kGone, kPresent, kEvicted, kRestored };

  void apply(const Trace::Event& event, const std::vector<EvictionChoice>& choices) {
    switch (event.kind) {
      case Kind::kCall:
        for (const ValueId output : trace_.calls[event.id].outputs) {
          states_[output] = State::kPresent;
        }
        break;
      case Kind::kIdle:
        if (choices[event.id] == EvictionChoice::kEvictAlways ||
            (choices[event.id] == EvictionChoice::kEvictOnce &&
             states_[event.id] == State::kPresent)) {
          set_state(event.id, State::kEvicted);
        }
        break;
      case Kind::kUse:
        if (states_[event.id] == State::kEvicted) {
          rematerialize(event.id, event.bytes, choices);
        }
        break;
      case Kind::kFree:
        set_state(event.id, State::kGone);
        break;
    }
  }

  void set_state(ValueId value, State state) {
    const auto missing = [&](State in) {
      return in == State::kEvicted ? trace_.values[value].bytes : 0;
    };
    evicted_bytes_ += missing(state) - missing(std::exchange(states_[value], state));
  }

  [[nodiscard]] bool is_absent(ValueId value) const {
    return trace_.values[value].producer != Trace::kPinned &&
           (states_[value] == State::kGone || states_[value] == State::kEvicted);
  }

  void rematerialize(ValueId target, Bytes plain_bytes,
                     const std::vector<EvictionChoice>& choices) {
    const std::vector<NodeId>& calls =
        walker_.calls_behind(trace_, target, [this](ValueId value) { return is_absent(value); });
    work_ += 8 * std::ssize(calls);
    for (const NodeId id : calls) {
      for (const ValueId output : trace_.calls[id].outputs) {
        last_reader_[output] = id;
      }
      for (const ValueId input : trace_.calls[id].inputs) {
        last_reader_[input] = id;
      }
    }
    Bytes intermediate_bytes = 0;
    for (const NodeId id : calls) {
      const Trace::Call& call = trace_.calls[id];
      Bytes here = plain_bytes - evicted_bytes_ + intermediate_bytes + call.temporary;
      for (const ValueId output : call.outputs) {
        here += trace_.values[output].bytes;
        if (output == target ||
            (states_[output] == State::kEvicted && choices[output] == EvictionChoice::kEvictOnce)) {
          set_state(output, State::kRestored);
        } else if (is_absent(output) && last_reader_[output] != id) {
          intermediate_bytes += trace_.values[output].bytes;
        }
      }
      for (const ValueId input : call.inputs) {
        intermediate_bytes -=
            is_absent(input) && last_reader_[input] == id ? trace_.values[input].bytes : 0;
      }
      outcome_.cost += call.cost;
      record_bytes(here);
    }
  }

  void record_bytes(Bytes bytes) {
    outcome_.peak = std::max(outcome_.peak, bytes);
    outcome_.overflow_area += static_cast<double>(std::max<Bytes>(bytes - budget_, 0));
  }

  const Trace& trace_;
  Bytes budget_;
  Walker walker_;
  std::vector<State> states_;
  std::vector<NodeId> last_reader_;
  Bytes evicted_bytes_ = 0;
  Outcome outcome_;
  std::int64_t work_ = 0;
};

/// Simulated annealing over the values' eviction choices.
class EvictionSearch {
 public:
  EvictionSearch(const Trace& trace, Bytes budget)
      : trace_(trace), budget_(budget), simulator_(trace, budget), choices_(trace.values.size()) {
    Bytes bytes = 1;
    std::vector<bool> listed(trace.values.size());
    for (const Trace::Event& event : trace.events) {
      if (event.kind == Kind::kIdle && trace.values[event.id].producer != Trace::kPinned &&
          !listed[event.id]) {
        listed[event.id] = true;
        candidates_.push_back(event.id);
        bytes += trace.values[event.id].bytes;
      }
    }
    double cost = 1e-9;
    for (const Trace::Call& call : trace.calls) {
      cost += call.cost;
    }
    mean_cost_ = cost / static_cast<double>(trace.calls.size() + 1);
    penalty_per_byte_ = kFirstEvictionPenalty * cost / static_cast<double>(bytes);
    current_ = simulator_.run(choices_);
    best_ = {.choices = choices_, .peak = current_.peak};
  }

  EvictionPlan run(std::int64_t work) {
    if (candidates_.empty() || best_.peak <= budget_) {
      return best_;
    }
    const std::int64_t moves = 1 + (kMaxMovesPerValue * std::ssize(candidates_) / kEvictionRounds);
    for (int round = 1; round <= kEvictionRounds; ++round) {
      const double temperature = kEvictionTemperature * mean_cost_ *
                                 std::pow(kEvictionCooling, 1.0 * round / kEvictionRounds);
      bool has_fitted = false;
      for (std::int64_t move = 0;
           move < moves && simulator_.work() < work / kEvictionRounds * round; ++move) {
        try_move(temperature);
        has_fitted = has_fitted || current_.peak <= budget_;
      }
      penalty_per_byte_ *= has_fitted ? 1 / kPenaltyFall : kPenaltyRise;
    }
    return best_;
  }

 private:
  void try_move(double temperature) {
    // Neighbours often gain only together, as the results of one call do.
    constexpr int kNearby = 6;
    const int first = random_.below(std::ssize(candidates_));
    const int near = std::clamp<int>(first - kNearby + random_.below((2 * kNearby) + 1), 0,
                                     std::ssize(candidates_) - 1);
    const double choice = random_.unit();
    const ValueId one = candidates_[first];
    const ValueId other = choice < 0.45   ? one
                          : choice < 0.75 ? candidates_[near]
                                          : random_.pick(candidates_);
    const std::pair before(choices_[one], choices_[other]);
    choices_[one] = another(before.first);
    choices_[other] = another(before.second);
    const Outcome outcome = simulator_.run(choices_);
    if (energy(outcome) > energy(current_) - (temperature * std::log(1 - random_.unit()))) {
      std::tie(choices_[one], choices_[other]) = before;
    } else {
      current_ = outcome;
      keep_if_best();
    }
  }

  EvictionChoice another(EvictionChoice choice) {
    if (choice != EvictionChoice::kEvictAlways && random_.chance(0.1)) {
      return EvictionChoice::kEvictAlways;
    }
    return choice == EvictionChoice::kEvictOnce ? EvictionChoice::kKeep
                                                : EvictionChoice::kEvictOnce;
  }

  [[nodiscard]] double energy(const Outcome& outcome) const {
    const auto highest = static_cast<double>(std::max<Bytes>(outcome.peak - budget_, 0));
    const double mean = outcome.overflow_area / static_cast<double>(trace_.events.size());
    return outcome.cost + (penalty_per_byte_ * (highest + (kAreaWeight * mean)));
  }

  void keep_if_best() {
    if (std::pair(std::max(current_.peak, budget_), current_.cost) <
        std::pair(std::max(best_.peak, budget_), best_.cost)) {
      best_ = {.choices = choices_, .peak = current_.peak, .cost = current_.cost};
    }
  }

  const Trace& trace_;
  Bytes budget_;
  TraceSimulator simulator_;
  Random random_{0};
  std::vector<ValueId> candidates_;
  std::vector<EvictionChoice> choices_;
  Outcome current_;
  double mean_cost_ = 0;
  double penalty_per_byte_ = 0;
  EvictionPlan best_;
};

}  // namespace

EvictionPlan simulate_evictions(const Trace& trace, std::vector<EvictionChoice> choices) {
  const Outcome outcome = TraceSimulator(trace, kMaxTotalBytes).run(choices);
  return {.choices = std::move(choices), .peak = outcome.peak, .cost = outcome.cost};
}

EvictionPlan choose_evictions(const Trace& trace, Bytes budget, std::int64_t work) {
  return EvictionSearch(trace, budget).run(work);
}

}  // namespace refleet::detail::plan
