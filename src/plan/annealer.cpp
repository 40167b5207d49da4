#include "plan/annealer.h"

#include <algorithm>
#include <cmath>

#include "base/interruption.h"
#include "plan/moves.h"
#include "plan/random.h"
#include "plan/timeline.h"
#include "plan/topology.h"

namespace refleet::detail::plan {
namespace {

/// The temperature and the price of overflow change once a round.
constexpr int kRounds = 400;
/// The last temperature over the first.
constexpr double kCooling = 0.01;
/// What a region's overflow weighs beside the highest. It gives a slope where peaks tie.
constexpr double kRegionWeight = 0.25;
/// How hard lifetimes are drawn short, in temperatures. It makes room for later moves, and keeps
/// a value's uses near enough to find it in the cache.
constexpr double kCompaction = 0.05;
/// What every step costs on top, in mean node costs, so that free nodes are not repeated for
/// nothing.
constexpr double kStepCost = 1e-4;
/// The price of overflow starts at this many mean node costs per mean value, and moves in steps
/// that keep about this share of the search within the budget.
constexpr double kFirstPrice = 0.1;
constexpr double kPriceStep = 1.1;
constexpr double kFittingShare = 0.2;
/// How far below the best peak a shrinking search first aims.
constexpr double kShrinkStep = 0.03;
/// Where a value has thousands of readers, moves are slow, and a round makes fewer.
constexpr std::int64_t kMostWorkPerMove = 200;
constexpr std::int64_t kMostStepsPerNode = 12;

class Annealer {
 public:
  Annealer(const Graph& graph, const Schedule& start, const Annealing& settings)
      : settings_(settings),
        topology_(graph),
        timeline_(graph, topology_),
        random_(settings.seed),
        moves_(graph, topology_, timeline_, random_),
        node_count_(std::ssize(graph.nodes)),
        budget_(settings.budget) {
    double bytes = 0;
    for (const Value& value : graph.values) {
      bytes += static_cast<double>(value.bytes);
    }
    for (const Node& node : graph.nodes) {
      plain_cost_ += node.cost;
    }
    mean_cost_ = plain_cost_ > 0 ? plain_cost_ / static_cast<double>(node_count_) : 1;
    mean_bytes_ = std::max(bytes / static_cast<double>(node_count_), 1.0);
    price_ = kFirstPrice * mean_cost_ / mean_bytes_;
    timeline_.load(start);
    best_ = {.schedule = start, .peak = timeline_.profile().peak(), .cost = timeline_.cost()};
  }

  Schedule run() {
    // Loading a timeline costs about as much as a move for every tenth node.
    const std::int64_t moves_per_round = std::max(settings_.moves / kRounds, 1 + (node_count_ / 4));
    const std::int64_t rounds = settings_.moves / moves_per_round;
    for (std::int64_t round = 0; round < rounds && !is_optimal(); ++round) {
      allow_interruption();
      const double progress = static_cast<double>(round) / static_cast<double>(rounds);
      temperature_ = settings_.heat * mean_cost_ * std::pow(kCooling, progress);
      if (settings_.shrink && best_.peak <= budget_) {
        const double step = kShrinkStep * (1.02 - progress);
        budget_ = best_.peak - 1 - static_cast<Bytes>(step * static_cast<double>(best_.peak));
      }
      adjust_price(run_round(moves_per_round));
      timeline_.load(timeline_.schedule());
    }
    return best_.schedule;
  }

 private:
  /// Returns the share of the round that kept the budget.
  double run_round(std::int64_t moves) {
    std::int64_t fitting = 0;
    double energy = energy_without_overflow() + overflow_penalty();
    const std::int64_t most_work = timeline_.work() + (kMostWorkPerMove * moves);
    std::int64_t move = 0;
    for (; move < moves && timeline_.work() < most_work; ++move) {
      if (try_move(energy)) {
        timeline_.commit();
        keep_if_best();
      } else {
        timeline_.roll_back();
      }
      fitting += timeline_.profile().peak() <= budget_ ? 1 : 0;
    }
    return static_cast<double>(fitting) / static_cast<double>(move);
  }

  bool try_move(double& energy) {
    if (!moves_.propose(budget_) || !timeline_.settle() ||
        timeline_.cost() > settings_.highest_cost ||
        timeline_.steps() > kMostStepsPerNode * node_count_) {
      return false;
    }
    const double acceptable = energy - (temperature_ * std::log(1 - random_.unit()));
    double proposed = energy_without_overflow();
    if (proposed > acceptable) {
      return false;
    }
    timeline_.update_profile();
    proposed += overflow_penalty();
    if (proposed > acceptable) {
      return false;
    }
    energy = proposed;
    return true;
  }

  [[nodiscard]] double energy_without_overflow() const {
    return timeline_.cost() + (kStepCost * mean_cost_ * static_cast<double>(timeline_.steps())) +
           (kCompaction * temperature_ * timeline_.area() / mean_bytes_ /
            std::sqrt(timeline_.slots()));
  }

  [[nodiscard]] double overflow_penalty() const {
    const MemoryProfile& profile = timeline_.profile();
    const auto highest = static_cast<double>(std::max<Bytes>(profile.peak() - budget_, 0));
    return price_ * (highest + (kRegionWeight * profile.regional_overflow(budget_)));
  }

  /// The price rises until the budget is met, so cheap evictions come first. Then it keeps the
  /// search on the budget's edge, where trading one recomputation for another is easiest.
  void adjust_price(double fitting_share) {
    price_ *= fitting_share < kFittingShare ? kPriceStep : 1 / kPriceStep;
  }

  void keep_if_best() {
    const Bytes peak = timeline_.profile().peak();
    const Bytes floor = settings_.shrink ? 0 : budget_;
    const Bytes excess = std::max(peak, floor) - std::max(best_.peak, floor);
    if (excess < 0 || (excess == 0 && timeline_.cost() < best_.cost * (1 - 1e-9))) {
      best_ = {.schedule = timeline_.schedule(), .peak = peak, .cost = timeline_.cost()};
    }
  }

  [[nodiscard]] bool is_optimal() const {
    return !settings_.shrink && best_.peak <= budget_ && std::ssize(best_.schedule) == node_count_;
  }

  Annealing settings_;
  Topology topology_;
  Timeline timeline_;
  Random random_;
  Moves moves_;
  std::int64_t node_count_;
  double plain_cost_ = 0;
  double mean_cost_ = 0;
  double mean_bytes_ = 0;
  Bytes budget_;
  double temperature_ = 0;
  /// What a byte over the budget costs.
  double price_ = 0;
  Plan best_;
};

}  // namespace

Schedule anneal(const Graph& graph, const Schedule& start, const Annealing& settings) {
  if (graph.nodes.empty()) {
    return start;
  }
  return Annealer(graph, start, settings).run();
}

}  // namespace refleet::detail::plan
