#include "plan/fixed_order.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "plan/random.h"

namespace refleet::detail::plan {
namespace {

using Kind = Trace::Event::Kind;

constexpr int kEvictionRounds = 80;
constexpr std::int64_t kMostMovesPerValue = 120;
/// In mean call costs, and the last temperature over the first.
constexpr double kHeat = 0.15;
constexpr double kEvictionCooling = 0.03;
/// The price of overflow starts where dropping everything would cost this share of the calls.
constexpr double kFirstEvictionPrice = 0.02;
constexpr double kPriceRise = 1.4;
constexpr double kPriceFall = 1.15;
/// What the mean overflow weighs beside the highest. It gives a slope where peaks tie.
constexpr double kAreaWeight = 3;

struct Outcome {
  Bytes peak = 0;
  double cost = 0;
  double overflow_area = 0;
};

class Simulator {
 public:
  Simulator(const Trace& trace, Bytes budget)
      : trace_(trace), budget_(budget), last_reader_(trace.values.size()) {}

  Outcome run(const std::vector<EvictionChoice>& fates) {
    outcome_ = {};
    dropped_bytes_ = 0;
    states_.assign(trace_.values.size(), State::kGone);
    work_ += std::ssize(trace_.events);
    for (const Trace::Event& event : trace_.events) {
      apply(event, fates);
      reach(event.peak - dropped_bytes_);
    }
    return outcome_;
  }

  [[nodiscard]] std::int64_t work() const { return work_; }

 private:
  enum class State : std::uint8_t { kGone, kPresent, kEvicted, kRestored };

  void apply(const Trace::Event& event, const std::vector<EvictionChoice>& fates) {
    switch (event.kind) {
      case Kind::kCall:
        for (const ValueId output : trace_.calls[event.id].outputs) {
          states_[output] = State::kPresent;
        }
        break;
      case Kind::kIdle:
        if (fates[event.id] == EvictionChoice::kEvictAlways ||
            (fates[event.id] == EvictionChoice::kEvictOnce &&
             states_[event.id] == State::kPresent)) {
          become(event.id, State::kEvicted);
        }
        break;
      case Kind::kUse:
        if (states_[event.id] == State::kEvicted) {
          remake(event.id, event.bytes, fates);
        }
        break;
      case Kind::kFree:
        become(event.id, State::kGone);
        break;
    }
  }

  void become(ValueId value, State state) {
    const auto missing = [&](State in) {
      return in == State::kEvicted ? trace_.values[value].bytes : 0;
    };
    dropped_bytes_ += missing(state) - missing(std::exchange(states_[value], state));
  }

  [[nodiscard]] bool is_absent(ValueId value) const {
    return trace_.values[value].maker != Trace::kKept &&
           (states_[value] == State::kGone || states_[value] == State::kEvicted);
  }

  void remake(ValueId target, Bytes plain_bytes, const std::vector<EvictionChoice>& fates) {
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
    Bytes passing = 0;
    for (const NodeId id : calls) {
      const Trace::Call& call = trace_.calls[id];
      Bytes here = plain_bytes - dropped_bytes_ + passing + call.temporary;
      for (const ValueId output : call.outputs) {
        here += trace_.values[output].bytes;
        if (output == target ||
            (states_[output] == State::kEvicted && fates[output] == EvictionChoice::kEvictOnce)) {
          become(output, State::kRestored);
        } else if (is_absent(output) && last_reader_[output] != id) {
          passing += trace_.values[output].bytes;
        }
      }
      for (const ValueId input : call.inputs) {
        passing -= is_absent(input) && last_reader_[input] == id ? trace_.values[input].bytes : 0;
      }
      outcome_.cost += call.cost;
      reach(here);
    }
  }

  void reach(Bytes bytes) {
    outcome_.peak = std::max(outcome_.peak, bytes);
    outcome_.overflow_area += static_cast<double>(std::max<Bytes>(bytes - budget_, 0));
  }

  const Trace& trace_;
  Bytes budget_;
  Walker walker_;
  std::vector<State> states_;
  std::vector<NodeId> last_reader_;
  Bytes dropped_bytes_ = 0;
  Outcome outcome_;
  std::int64_t work_ = 0;
};

/// Simulated annealing over the values' fates.
class Search {
 public:
  Search(const Trace& trace, Bytes budget)
      : trace_(trace), budget_(budget), simulator_(trace, budget), fates_(trace.values.size()) {
    Bytes bytes = 1;
    std::vector<bool> listed(trace.values.size());
    for (const Trace::Event& event : trace.events) {
      if (event.kind == Kind::kIdle && trace.values[event.id].maker != Trace::kKept &&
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
    price_ = kFirstEvictionPrice * cost / static_cast<double>(bytes);
    present_ = simulator_.run(fates_);
    best_ = {.fates = fates_, .peak = present_.peak};
  }

  EvictionPlan run(std::int64_t work) {
    if (candidates_.empty() || best_.peak <= budget_) {
      return best_;
    }
    const std::int64_t moves = 1 + (kMostMovesPerValue * std::ssize(candidates_) / kEvictionRounds);
    for (int round = 1; round <= kEvictionRounds; ++round) {
      const double temperature =
          kHeat * mean_cost_ * std::pow(kEvictionCooling, 1.0 * round / kEvictionRounds);
      bool has_fitted = false;
      for (std::int64_t move = 0;
           move < moves && simulator_.work() < work / kEvictionRounds * round; ++move) {
        try_move(temperature);
        has_fitted = has_fitted || present_.peak <= budget_;
      }
      price_ *= has_fitted ? 1 / kPriceFall : kPriceRise;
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
    const std::pair before(fates_[one], fates_[other]);
    fates_[one] = another(before.first);
    fates_[other] = another(before.second);
    const Outcome outcome = simulator_.run(fates_);
    if (energy(outcome) > energy(present_) - (temperature * std::log(1 - random_.unit()))) {
      std::tie(fates_[one], fates_[other]) = before;
    } else {
      present_ = outcome;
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
    return outcome.cost + (price_ * (highest + (kAreaWeight * mean)));
  }

  void keep_if_best() {
    if (std::pair(std::max(present_.peak, budget_), present_.cost) <
        std::pair(std::max(best_.peak, budget_), best_.cost)) {
      best_ = {.fates = fates_, .peak = present_.peak, .cost = present_.cost};
    }
  }

  const Trace& trace_;
  Bytes budget_;
  Simulator simulator_;
  Random random_{0};
  std::vector<ValueId> candidates_;
  std::vector<EvictionChoice> fates_;
  Outcome present_;
  double mean_cost_ = 0;
  /// What a byte over the budget costs.
  double price_ = 0;
  EvictionPlan best_;
};

}  // namespace

EvictionPlan simulate_drops(const Trace& trace, std::vector<EvictionChoice> fates) {
  const Outcome outcome = Simulator(trace, kMaxTotalBytes).run(fates);
  return {.fates = std::move(fates), .peak = outcome.peak, .cost = outcome.cost};
}

EvictionPlan choose_drops(const Trace& trace, Bytes budget, std::int64_t work) {
  return Search(trace, budget).run(work);
}

}  // namespace refleet::detail::plan
