// The random edits that the annealer tries on a timeline.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/graph.h"
#include "plan/random.h"
#include "plan/timeline.h"
#include "plan/topology.h"

namespace refleet::detail::plan {

class Moves {
 public:
  Moves(const Graph& graph, const Topology& topology, Timeline& timeline, Random& random);

  /// Edits the timeline, aiming at the slots that pass `budget`. False if the edit came to nothing.
  /// Either way the caller commits it or rolls it back.
  [[nodiscard]] bool propose(Bytes budget);

 private:
  /// How far a recomputation reaches back through inputs that are no longer live.
  struct Reach {
    int depth;
    double dearest_node;
    double smallest_input;
  };

  bool evict(Slot hot);
  bool repeat_before_use();
  bool drop_repeat();
  bool move(Slot slot);
  bool move_across(Slot hot);

  bool recompute(ValueId value, Slot use, Slot freed_at);
  void gather_chain(NodeId node, Slot use, Slot freed_at, Reach reach);
  bool move_later(Slot slot, Slot target);
  bool move_earlier(Slot slot, Slot target);
  void gather_private_producers(std::size_t limit);
  bool relocate_group(Slot target);
  bool insert_chain(Slot before);

  [[nodiscard]] ValueId value_live_across(Slot slot);
  [[nodiscard]] Slot first_use_after(ValueId value, Slot slot) const;
  [[nodiscard]] Slot last_use_before(ValueId value, Slot slot) const;
  [[nodiscard]] Slot first_reader(Slot slot) const;
  [[nodiscard]] Slot step_near(Slot slot) const;
  [[nodiscard]] bool in_group(Slot slot) const;

  const Graph& graph_;
  const Topology& topology_;
  Timeline& timeline_;
  Random& random_;
  /// Each value stands here more often the larger it is.
  std::vector<ValueId> values_by_weight_;
  /// The nodes to insert, in order.
  std::vector<NodeId> chain_;
  /// The steps that move together.
  std::vector<Slot> group_;
};

}  // namespace refleet::detail::plan
