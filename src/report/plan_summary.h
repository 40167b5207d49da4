// What a report shows of a plan. Compiled steps and eager budgets each implement PlanSummary.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace refleet::detail {

struct SummaryRow {
  std::string label;
  int count = 0;
  double amount = 0;
};

/// Sums amounts, such as bytes or seconds, by label.
class Tally {
 public:
  void add(const std::string& label, double amount, int count = 1) {
    SummaryRow& row = rows_[label];
    row = {.label = label, .count = row.count + count, .amount = row.amount + amount};
  }

  /// The rows, largest amount first. Those after the first `most` are summed into one.
  [[nodiscard]] std::vector<SummaryRow> largest(std::size_t most) const {
    std::vector<SummaryRow> rows;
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

inline std::string module_label(const std::string& module) {
  return module.empty() ? "outside any named module" : module;
}

class PlanSummary {
 public:
  /// Memory over the step: successive spans of time in seconds, each with the bytes live in it.
  using Memory = std::vector<std::pair<double, std::int64_t>>;

  struct Prediction {
    std::int64_t peak_bytes = 0;
    /// The step's time divided by the plain step's.
    double time_ratio = 1;
  };

  virtual ~PlanSummary() = default;

  /// Whether the figures come from a step that has run, and not from a plan.
  [[nodiscard]] virtual bool is_measured() const { return false; }
  /// Seconds spent recomputing, by kind of op or by module.
  [[nodiscard]] virtual Tally recomputed(bool by_module) const = 0;
  /// The bytes that are live at the peak, by the op that made them or by module.
  [[nodiscard]] virtual Tally peak(bool by_module) const = 0;
  /// The values that are stored in fewer bits, by module, in their unpacked bytes.
  [[nodiscard]] virtual Tally packed() const = 0;
  /// For each tile group: its modules, its number of tiles, and its largest value in one tile.
  [[nodiscard]] virtual Tally tiled() const { return {}; }
  /// Where the peak occurs, as in "in aten::mm (model.py:12)".
  [[nodiscard]] virtual std::string peak_place() const = 0;
  [[nodiscard]] virtual Memory memory(bool of_plain_step) const = 0;
  /// Predicts the peak and time under another budget. No value means "min".
  [[nodiscard]] virtual Prediction predict(std::optional<std::int64_t> budget) const = 0;
};

/// The recomputed ops by kind, slowest first, and what is tiled. Empty if there is neither.
std::string describe_recomputation(const PlanSummary& summary);

/// What is live at the peak, the largest first.
std::string describe_peak(const PlanSummary& summary);

}  // namespace refleet::detail
