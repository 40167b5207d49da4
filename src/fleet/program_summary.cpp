#include "fleet/plan_summary.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <format>
#include <functional>
#include <map>
#include <set>
#include <utility>

namespace refleet::detail {
namespace {

class Tally {
 public:
  void add(const std::string& label, double amount, int count = 1) {
    SummaryRow& row = rows_[label];
    row = {.label = label, .count = row.count + count, .amount = row.amount + amount};
  }

  [[nodiscard]] Summary largest(std::size_t most) const {
    Summary rows;
    rows.reserve(rows_.size());
    for (const auto& [label, row] : rows_) {
      rows.push_back(row);
    }
    std::ranges::stable_sort(rows, std::greater(), &SummaryRow::amount);
    for (; rows.size() > most + 1; rows.pop_back()) {
      rows[most].label = "others";
      rows[most].count += rows.back().count;
      rows[most].amount += rows.back().amount;
    }
    return rows;
  }

 private:
  std::map<std::string, SummaryRow> rows_;
};

std::string module_of(const Op& op) {
  return op.module.empty() ? "outside any named module" : op.module;
}

}  // namespace

Summary summarize_recomputed(const PlannedProgram& planned, std::size_t most, bool by_module) {
  Tally tally;
  std::vector<bool> ran(planned.program.ops.size());
  for (const Instruction& instruction : planned.schedule) {
    if (const Op& op = planned.program.ops[instruction.op]; ran[instruction.op]) {
      tally.add(by_module ? module_of(op) : op.name, planned.graph.nodes[instruction.op].cost);
    }
    ran[instruction.op] = true;
  }
  return tally.largest(most);
}

Summary summarize_peak(const PlannedProgram& planned, std::size_t most, bool by_module) {
  Tally tally;
  for (const ValueId id : planned.values_at_peak) {
    const Value& value = planned.program.values[id];
    const Op& op = planned.program.ops[value.producer];
    tally.add(by_module ? module_of(op) : std::format("{} from {}", value.type_name, op.label()),
              static_cast<double>(value.bytes));
  }
  if (planned.gradient_bytes_at_peak > 0) {
    tally.add("new gradients", static_cast<double>(planned.gradient_bytes_at_peak));
  }
  if (planned.temporary_bytes_at_peak > 0) {
    tally.add("the kernel's temporaries", static_cast<double>(planned.temporary_bytes_at_peak));
  }
  return tally.largest(most);
}

Summary summarize_packed(const PlannedProgram& planned, std::size_t most) {
  Tally tally;
  for (const Op& op : planned.program.ops) {
    if (op.packs_bytes > 0) {
      tally.add(module_of(op), static_cast<double>(op.packs_bytes));
    }
  }
  return tally.largest(most);
}

Summary summarize_tiled(const PlannedProgram& planned, std::size_t most) {
  struct Region {
    std::set<std::string> modules;
    int tiles = 0;
    std::int64_t bytes = 0;
  };
  std::map<int, Region> regions;
  for (const Op& op : planned.program.ops) {
    if (op.tile.region != kNone) {
      Region& region = regions[op.tile.region];
      region.modules.insert(module_of(op));
      region.tiles = std::max(region.tiles, op.tile.index + 1);
      region.bytes = std::max(region.bytes, planned.program.values[op.made[0]].bytes);
    }
  }
  constexpr std::size_t kMostNames = 4;
  Tally tally;
  for (const auto& [number, region] : regions) {
    std::vector<std::string> names(region.modules.begin(), region.modules.end());
    if (names.size() > kMostNames) {
      names[kMostNames - 1] = std::format("and {} more", names.size() - kMostNames + 1);
      names.resize(kMostNames);
    }
    tally.add(c10::Join(", ", names), static_cast<double>(region.bytes), region.tiles);
  }
  return tally.largest(most);
}

std::string describe_peak_place(const PlannedProgram& planned) {
  return planned.peak_op == kNone ? "at the step's end"
                                  : "in " + planned.program.ops[planned.peak_op].label();
}

}  // namespace refleet::detail
