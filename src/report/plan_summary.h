// What a step does to fit, summed up for the report's text and its page.
#pragma once

#include <algorithm>
#include <cstddef>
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

/// The largest amounts first.
using Summary = std::vector<SummaryRow>;

class Tally {
 public:
  void add(const std::string& label, double amount, int count = 1) {
    SummaryRow& row = rows_[label];
    row = {.label = label, .count = row.count + count, .amount = row.amount + amount};
  }

  /// Rows past `most` become one.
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

inline std::string module_label(const std::string& module) {
  return module.empty() ? "outside any named module" : module;
}

class PlanSummary {
 public:
  /// Stretches of time in seconds, and the bytes that are live meanwhile.
  using Memory = std::vector<std::pair<double, std::int64_t>>;

  struct Outlook {
    std::int64_t peak_bytes = 0;
    /// To the plain step's.
    double time_ratio = 1;
  };

  virtual ~PlanSummary() = default;

  /// In seconds, by kind of op, or by module.
  [[nodiscard]] virtual Tally recomputed(bool by_module) const = 0;
  /// In bytes.
  [[nodiscard]] virtual Tally peak(bool by_module) const = 0;
  /// By module, in the bytes that the values would take unpacked.
  [[nodiscard]] virtual Tally packed() const = 0;
  /// For each region its modules, its tiles, and the bytes of its largest value in one tile.
  [[nodiscard]] virtual Tally tiled() const { return {}; }
  /// As in "in aten::mm (model.py:12)".
  [[nodiscard]] virtual std::string peak_place() const = 0;
  [[nodiscard]] virtual Memory memory(bool of_plain_step) const = 0;
  /// What another budget would give. Nothing stands for "min".
  [[nodiscard]] virtual Outlook foresee(std::optional<std::int64_t> budget) const = 0;
};

}  // namespace refleet::detail
