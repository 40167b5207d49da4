// A sparse schedule that can be edited, priced and rolled back in small steps.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/graph.h"
#include "plan/memory_profile.h"
#include "plan/topology.h"

namespace refleet::detail::plan {

/// The slots over which one computation of a value is live, both ends included.
struct Lifetime {
  Slot start = 0;
  Slot end = 0;
  bool operator==(const Lifetime&) const = default;
};

/// An edit is any number of place() and remove() calls, then settle(), optionally update_profile(),
/// and at last commit() or roll_back(). Lifetimes keep their old values until settle().
class Timeline {
 public:
  static constexpr NodeId kEmpty = -1;

  Timeline(const Graph& graph, const Topology& topology);

  /// Starts over from a valid schedule, with even gaps between its steps.
  void load(const Schedule& schedule);
  [[nodiscard]] Schedule schedule() const;

  void place(NodeId node, Slot slot);
  void remove(Slot slot);
  /// Drops repeats that nothing reads any more and prices the edit. False if the order is invalid.
  [[nodiscard]] bool settle();
  /// Kept apart from settle(), since most edits are refused on their cost alone.
  void update_profile();
  void commit();
  void roll_back();

  [[nodiscard]] Slot slots() const { return static_cast<Slot>(node_at_.size()); }
  [[nodiscard]] NodeId node_at(Slot slot) const { return node_at_[slot]; }
  /// In ascending order.
  [[nodiscard]] const std::vector<Slot>& runs(NodeId node) const { return runs_[node]; }
  /// The lifetime that a use at `slot` would read, or null.
  [[nodiscard]] const Lifetime* lifetime_before(ValueId value, Slot slot) const;
  [[nodiscard]] const MemoryProfile& profile() const { return profile_; }
  [[nodiscard]] double cost() const { return totals_.cost; }
  [[nodiscard]] std::int64_t steps() const { return totals_.steps; }
  /// How many uses of values have been looked at, ever.
  [[nodiscard]] std::int64_t work() const { return work_; }
  /// Live bytes, summed over all slots.
  [[nodiscard]] double area() const { return totals_.area; }

 private:
  struct Totals {
    double cost = 0;
    double area = 0;
    std::int64_t steps = 0;
  };
  /// What a step adds to the values that are live at it.
  struct Surcharge {
    Bytes bytes = 0;
    double cost = 0;
  };
  struct SlotEdit {
    Slot slot;
    NodeId previous;
  };
  struct LifetimeEdit {
    ValueId value;
    std::size_t first_saved;
  };
  struct SurchargeEdit {
    Slot slot;
    Surcharge previous;
  };
  struct RangeEdit {
    Slot first;
    Slot last;
    Bytes bytes;
  };

  void assign(Slot slot, NodeId node);
  void edit(Slot slot, NodeId node);
  void mark_stale(ValueId value);
  [[nodiscard]] bool is_ordered(NodeId node) const;
  [[nodiscard]] bool may_start_at(NodeId node, Slot slot) const;
  void refresh_lifetimes(ValueId value);
  void charge_difference(std::span<const Lifetime> before, std::span<const Lifetime> after,
                         Bytes bytes);
  void charge(Slot first, Slot last, Bytes bytes);
  void drop_unread_runs(NodeId node);
  void refresh_surcharge(Slot slot);

  const Graph& graph_;
  const Topology& topology_;
  std::vector<NodeId> node_at_;
  std::vector<std::vector<Slot>> runs_;
  std::vector<std::vector<Lifetime>> lifetimes_;
  std::vector<Surcharge> surcharges_;
  MemoryProfile profile_;
  Totals totals_;
  std::int64_t work_ = 0;

  std::vector<ValueId> stale_values_;
  std::vector<std::uint8_t> is_stale_;
  std::vector<Slot> stale_slots_;
  std::vector<NodeId> maybe_unread_;

  Totals committed_;
  std::vector<SlotEdit> slot_edits_;
  std::vector<LifetimeEdit> lifetime_edits_;
  std::vector<Lifetime> saved_lifetimes_;
  std::vector<SurchargeEdit> surcharge_edits_;
  std::vector<RangeEdit> range_edits_;
  bool profile_updated_ = false;
};

}  // namespace refleet::detail::plan
