#include "compile/schedule/plan_history.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>

#include "base/hasher.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMostChoices = 48;
/// Choices within this factor of each other's pressure are not worth keeping both.
constexpr double kSimilarPressure = 1.04;
/// At more than this factor from a full search, another variant may well be faster.
constexpr double kFarthestPressure = 2;

bool is_within(double factor, double left, double right) {
  return left <= factor * right && right <= factor * left;
}

}  // namespace

const PlanChoices* PlanHistory::nearest(std::uint64_t sizes, double pressure) const {
  // A schedule from a higher pressure tends to fit as it is, and so counts as nearer.
  const auto distance = [&](const PlanChoices& known) {
    const double rise = std::log(pressure / known.pressure);
    return std::pair(rise > 0 ? 3 * rise : -rise, known.sizes != sizes);
  };
  const PlanChoices* found = nullptr;
  for (const PlanChoices& known : choices) {
    if (is_within(kFarthestPressure, known.searched_pressure, pressure) &&
        (found == nullptr || distance(known) < distance(*found))) {
      found = &known;
    }
  }
  return found;
}

void PlanHistory::add(PlanChoices fresh) {
  const auto similar = std::ranges::find_if(choices, [&](const PlanChoices& known) {
    return is_within(kSimilarPressure, known.pressure, fresh.pressure);
  });
  if (similar == choices.end()) {
    if (choices.size() >= kMostChoices) {
      choices.erase(choices.begin());
    }
    choices.push_back(std::move(fresh));
  } else if (fresh.is_searched || (!similar->is_searched && fresh.pressure > similar->pressure)) {
    *similar = std::move(fresh);
  }
}

std::uint64_t hash_of_ops(const Program& captured, const PassOptions& passes) {
  Hasher hasher;
  hasher.add(passes.optimizes, passes.exact, passes.weight_of_input.empty(),
             passes.recompute.no_recompute_segments.size(),
             passes.recompute.refined_ops_patterns.size());
  if (!passes.turn_of_weight.empty()) {
    hasher.add(passes.turn_of_weight.size());
  }
  if (const JobLayout& job = passes.job;
      !job.is_on_host.empty() || passes.recompute.enable_offload) {
    hasher.add(job.updates_in_backward, job.has_gradients, std::ranges::count(job.is_on_host, true),
               std::ranges::count(job.updates, 0, &WeightUpdate::staged_bytes));
  }
  for (const std::string& name : passes.recompute.checkpoints) {
    hasher.add(name);
  }
  for (const Op& op : captured.ops) {
    hasher.add(op.name(), op.grad_input(), op.source.recompute_id, op.made.size());
    for (const Operand& operand : op.operands) {
      hasher.add(operand.ref.value, static_cast<int>(operand.ref.meta.dtype));
    }
  }
  return hasher.value();
}

std::uint64_t hash_of_sizes(const Program& captured) {
  Hasher hasher;
  for (const Value& value : captured.values) {
    hasher.add(value.bytes);
  }
  return hasher.value();
}

std::vector<plan::Label> label_nodes(const Program& variant, const plan::Graph& graph,
                                     std::size_t captured_values) {
  std::vector<plan::Label> labels;
  std::unordered_map<std::uint64_t, int> counts;
  for (const Op& op : variant.ops) {
    Hasher hasher;
    // Passes keep the ids of captured values, whichever op comes to make them.
    if (!op.made.empty() && std::cmp_less(op.made[0], captured_values)) {
      hasher.add(op.made[0]);
    } else {
      hasher.add(op.name(), op.grad_input(), op.source.module, op.source.in_backward,
                 op.source.tile.index);
    }
    const int earlier = counts[hasher.value()]++;
    labels.push_back(hasher.add(earlier).value());
  }
  // The node that hands out the results.
  labels.push_back(0);
  // A fetch is named after the first node that makes or reads its value.
  std::vector<plan::Label> of_value(graph.values.size());
  for (std::size_t id = labels.size(); id-- > 0 && labels.size() < graph.nodes.size();) {
    for (int place = 0; const auto* values : {&graph.nodes[id].outputs, &graph.nodes[id].inputs}) {
      for (const plan::ValueId value : *values) {
        of_value[value] = Hasher().add(labels[id], ++place).value();
      }
    }
  }
  while (labels.size() < graph.nodes.size()) {
    labels.push_back(of_value[graph.nodes[labels.size()].outputs[0]]);
  }
  return labels;
}

}  // namespace refleet::detail
