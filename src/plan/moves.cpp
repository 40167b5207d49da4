#include "plan/moves.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace refleet::detail::plan {
namespace {

constexpr std::size_t kLongestChain = 48;
constexpr std::size_t kLargestGroup = 24;
/// How many steps an insertion may push aside.
constexpr int kMostShifted = 32;
constexpr int kSamplingTries = 24;
constexpr Slot kNone = -1;

}  // namespace

Moves::Moves(const Graph& graph, const Topology& topology, Timeline& timeline, Random& random)
    : graph_(graph), topology_(topology), timeline_(timeline), random_(random) {
  double total = 0;
  for (const Value& value : graph.values) {
    total += std::sqrt(static_cast<double>(value.bytes));
  }
  const double copies_per_unit = 8.0 * static_cast<double>(graph.values.size()) / total;
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    if (const auto bytes = static_cast<double>(graph.values[value].bytes); bytes > 0) {
      const auto copies = static_cast<std::size_t>(std::ceil(std::sqrt(bytes) * copies_per_unit));
      values_by_weight_.insert(values_by_weight_.end(), copies, value);
    }
  }
}

bool Moves::propose(Bytes budget) {
  const auto hot = [&] { return timeline_.profile().hot_slot(budget, random_.bits()); };
  const double choice = random_.unit();
  if (choice < 0.25) {
    return evict(hot());
  }
  if (choice < 0.35) {
    return repeat_before_use();
  }
  if (choice < 0.55) {
    return drop_repeat();
  }
  if (choice < 0.70) {
    return move_across(hot());
  }
  if (choice < 0.75) {
    return move(step_near(hot() + random_.below(33) - 16));
  }
  return move(random_.pick(timeline_.runs(random_.below(std::ssize(graph_.nodes)))));
}

/// Frees a value over the hot slot by computing it again for its next use.
bool Moves::evict(Slot hot) {
  const ValueId value = value_live_across(hot);
  if (value < 0) {
    return false;
  }
  return recompute(value, first_use_after(value, hot), hot);
}

bool Moves::repeat_before_use() {
  if (values_by_weight_.empty()) {
    return false;
  }
  const ValueId value = random_.pick(values_by_weight_);
  if (topology_.consumers[value].empty()) {
    return false;
  }
  const Slot use = random_.pick(timeline_.runs(random_.pick(topology_.consumers[value])));
  return recompute(value, use, use - 1);
}

bool Moves::drop_repeat() {
  for (int attempt = 0; attempt < kSamplingTries; ++attempt) {
    const std::vector<Slot>& runs = timeline_.runs(random_.below(std::ssize(graph_.nodes)));
    if (runs.size() > 1) {
      timeline_.remove(runs[1 + random_.below(std::ssize(runs) - 1)]);
      return true;
    }
  }
  return false;
}

bool Moves::recompute(ValueId value, Slot use, Slot freed_at) {
  const NodeId producer = topology_.producer[value];
  if (graph_.nodes[producer].has_side_effect) {
    return false;
  }
  const double typical_cost = timeline_.cost() / static_cast<double>(timeline_.steps());
  const Reach reach{.depth = (1 << random_.below(6)) - random_.below(2),
                    .dearest_node = random_.chance(0.4)
                                        ? std::numeric_limits<double>::infinity()
                                        : typical_cost * std::exp2((6 * random_.unit()) - 2),
                    .smallest_input = static_cast<double>(graph_.values[value].bytes) *
                                      std::exp2(-6 * random_.unit())};
  chain_.clear();
  gather_chain(producer, use, freed_at, reach);
  return insert_chain(use);
}

void Moves::gather_chain(NodeId node, Slot use, Slot freed_at, Reach reach) {
  for (const ValueId input : graph_.nodes[node].inputs) {
    if (reach.depth == 0 || chain_.size() >= kLongestChain) {
      break;
    }
    const NodeId producer = topology_.producer[input];
    const Lifetime* lifetime = timeline_.lifetime_before(input, use);
    if (lifetime != nullptr && lifetime->end <= freed_at &&
        !graph_.nodes[producer].has_side_effect &&
        graph_.nodes[producer].cost <= reach.dearest_node &&
        static_cast<double>(graph_.values[input].bytes) >= reach.smallest_input &&
        std::ranges::find(chain_, producer) == chain_.end()) {
      Reach rest = reach;
      --rest.depth;
      gather_chain(producer, use, freed_at, rest);
    }
  }
  chain_.push_back(node);
}

/// Moves one step next to a step that it shares a value with, or some way towards it.
bool Moves::move(Slot slot) {
  if (slot == kNone) {
    return false;
  }
  const Node& node = graph_.nodes[timeline_.node_at(slot)];
  const auto distance = [&] { return 1 + random_.below(8 << random_.below(7)); };
  const double choice = random_.unit();
  if (choice < 0.25) {
    return move_later(slot, first_reader(slot));
  }
  if (choice < 0.35) {
    return move_later(slot, slot + 1 + random_.below(first_reader(slot) - slot));
  }
  if (choice < 0.5) {
    return move_later(slot, std::min(slot + distance(), timeline_.slots()));
  }
  if (choice < 0.65 || node.inputs.empty()) {
    return move_earlier(slot, std::max(slot - distance(), 0));
  }
  if (choice < 0.8) {
    return move_earlier(slot, last_use_before(random_.pick(node.inputs), slot) + 1);
  }
  Slot ready = 0;
  for (const ValueId input : node.inputs) {
    ready = std::max(ready, timeline_.lifetime_before(input, slot)->start + 1);
  }
  return move_earlier(slot, choice < 0.9 ? ready : ready + random_.below(slot - ready));
}

/// Frees a value over the hot slot by making it after that slot, or by finishing with it before.
bool Moves::move_across(Slot hot) {
  const ValueId value = value_live_across(hot);
  if (value < 0) {
    return false;
  }
  const Lifetime lifetime = *timeline_.lifetime_before(value, hot);
  if (random_.chance(0.5) || lifetime.end == timeline_.slots()) {
    const Slot use = first_use_after(value, hot);
    return move_later(lifetime.start,
                      random_.chance(0.5) ? use : hot + 1 + random_.below(use - hot));
  }
  const Slot previous_use = last_use_before(value, hot);
  return move_earlier(lifetime.end, random_.chance(0.5) ? previous_use + 1 : hot);
}

/// Takes along the steps before `target` that read its results, and perhaps those that only feed
/// it.
bool Moves::move_later(Slot slot, Slot target) {
  group_.assign(1, slot);
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const Slot member = group_[index];
    for (const ValueId output : graph_.nodes[timeline_.node_at(member)].outputs) {
      const Slot end = std::min(timeline_.lifetime_before(output, member + 1)->end, target - 1);
      for (const NodeId consumer : topology_.consumers[output]) {
        for (const Slot use : timeline_.runs(consumer)) {
          if (use > member && use <= end && !in_group(use)) {
            group_.push_back(use);
          }
        }
        if (group_.size() > kLargestGroup) {
          return false;
        }
      }
    }
  }
  if (random_.chance(0.5)) {
    gather_private_producers(group_.size() + (1U << random_.below(5)));
  }
  return relocate_group(target);
}

void Moves::gather_private_producers(std::size_t limit) {
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const Slot member = group_[index];
    for (const ValueId input : graph_.nodes[timeline_.node_at(member)].inputs) {
      const Slot producer = timeline_.lifetime_before(input, member)->start;
      if (group_.size() < limit && !in_group(producer) && in_group(first_reader(producer)) &&
          timeline_.lifetime_before(input, member)->end == first_reader(producer)) {
        group_.push_back(producer);
      }
    }
  }
}

/// Takes along the steps from `target` on whose results it reads, and perhaps its first readers.
bool Moves::move_earlier(Slot slot, Slot target) {
  group_.assign(1, slot);
  while (random_.chance(0.3) && first_reader(group_.back()) < timeline_.slots()) {
    group_.push_back(first_reader(group_.back()));
  }
  for (std::size_t index = 0; index < group_.size(); ++index) {
    const Slot member = group_[index];
    for (const ValueId input : graph_.nodes[timeline_.node_at(member)].inputs) {
      const Slot producer = timeline_.lifetime_before(input, member)->start;
      if (producer >= target && !in_group(producer)) {
        group_.push_back(producer);
      }
      if (group_.size() > kLargestGroup) {
        return false;
      }
    }
  }
  return relocate_group(target);
}

bool Moves::relocate_group(Slot target) {
  std::ranges::sort(group_);
  chain_.clear();
  for (const Slot member : group_) {
    chain_.push_back(timeline_.node_at(member));
    timeline_.remove(member);
  }
  return insert_chain(target);
}

/// Puts the chain between the steps before `before` and the rest, pushing later steps aside.
bool Moves::insert_chain(Slot before) {
  const auto count = static_cast<Slot>(chain_.size());
  Slot first = before;
  while (first > 0 && before - first < count + 2 &&
         timeline_.node_at(first - 1) == Timeline::kEmpty) {
    --first;
  }
  // Where there is room, leave a gap at either end for later insertions.
  first += before - first > count ? 1 : 0;
  int shifted = 0;
  for (Slot slot = first; slot - first < std::ssize(chain_); ++slot) {
    if (slot == timeline_.slots()) {
      return false;
    }
    if (const NodeId displaced = timeline_.node_at(slot); displaced != Timeline::kEmpty) {
      if (++shifted > kMostShifted) {
        return false;
      }
      chain_.push_back(displaced);
      timeline_.remove(slot);
    }
    timeline_.place(chain_[slot - first], slot);
  }
  return true;
}

ValueId Moves::value_live_across(Slot slot) {
  for (int attempt = 0; attempt < kSamplingTries && !values_by_weight_.empty(); ++attempt) {
    const ValueId value = random_.pick(values_by_weight_);
    const Lifetime* lifetime = timeline_.lifetime_before(value, slot);
    if (lifetime != nullptr && lifetime->end > slot) {
      return value;
    }
  }
  return -1;
}

/// The end of the timeline if there is none.
Slot Moves::first_use_after(ValueId value, Slot slot) const {
  Slot first = timeline_.slots();
  for (const NodeId consumer : topology_.consumers[value]) {
    for (const Slot use : timeline_.runs(consumer)) {
      first = use > slot ? std::min(first, use) : first;
    }
  }
  return first;
}

/// Where the value was made if there is none.
Slot Moves::last_use_before(ValueId value, Slot slot) const {
  Slot last = timeline_.lifetime_before(value, slot)->start;
  for (const NodeId consumer : topology_.consumers[value]) {
    for (const Slot use : timeline_.runs(consumer)) {
      last = use < slot ? std::max(last, use) : last;
    }
  }
  return last;
}

/// The first step after `slot` that needs a result of its node, or the end of the timeline.
Slot Moves::first_reader(Slot slot) const {
  Slot first = timeline_.slots();
  for (const ValueId output : graph_.nodes[timeline_.node_at(slot)].outputs) {
    first = std::min(first, first_use_after(output, slot));
  }
  return first;
}

Slot Moves::step_near(Slot slot) const {
  for (slot = std::max(slot, 0); slot < timeline_.slots(); ++slot) {
    if (timeline_.node_at(slot) != Timeline::kEmpty) {
      return slot;
    }
  }
  return kNone;
}

bool Moves::in_group(Slot slot) const {
  return std::ranges::find(group_, slot) != group_.end();
}

}  // namespace refleet::detail::plan
