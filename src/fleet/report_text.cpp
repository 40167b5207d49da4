#include "fleet/report_text.h"

#include <refleet/report.h>

#include <algorithm>
#include <format>
#include <functional>
#include <map>
#include <ostream>
#include <vector>

#include "fleet/sizes.h"

namespace refleet {
namespace detail {
namespace {

constexpr std::size_t kMostRows = 8;

struct Row {
  std::string label;
  int count = 0;
  double amount = 0;
};

/// Sums amounts by label, and prints the largest.
class Tally {
 public:
  void add(const std::string& label, double amount) {
    Row& row = rows_[label];
    row.label = label;
    ++row.count;
    row.amount += amount;
  }

  [[nodiscard]] std::string print(const std::function<std::string(double)>& format_amount) const {
    std::vector<Row> rows;
    rows.reserve(rows_.size());
    for (const auto& [label, row] : rows_) {
      rows.push_back(row);
    }
    std::ranges::stable_sort(rows, std::greater(), &Row::amount);
    for (; rows.size() > kMostRows + 1; rows.pop_back()) {
      rows[kMostRows].label = "others";
      rows[kMostRows].count += rows.back().count;
      rows[kMostRows].amount += rows.back().amount;
    }
    std::string text;
    for (const Row& row : rows) {
      text += std::format("  {:>10}  {}{}\n", format_amount(row.amount),
                          row.count > 1 ? std::format("{} x ", row.count) : "", row.label);
    }
    return text;
  }

 private:
  std::map<std::string, Row> rows_;
};

}  // namespace

std::string describe_recomputation(const PlannedProgram& planned) {
  const Program& program = planned.program;
  Tally tally;
  std::vector<bool> ran(program.ops.size());
  for (const Instruction& instruction : planned.schedule) {
    if (ran[instruction.op]) {
      tally.add(program.ops[instruction.op].name, planned.graph.nodes[instruction.op].cost);
    }
    ran[instruction.op] = true;
  }
  const std::string rows =
      tally.print([](double seconds) { return std::format("{:.1f} ms", 1e3 * seconds); });
  return rows.empty() ? rows : "Recomputed:\n" + rows;
}

std::string describe_peak(const PlannedProgram& planned) {
  const Program& program = planned.program;
  Tally tally;
  for (const ValueId id : planned.values_at_peak) {
    const Value& value = program.values[id];
    tally.add(std::format("{} from {}", value.type_name, program.ops[value.producer].label()),
              static_cast<double>(value.bytes));
  }
  if (planned.gradient_bytes_at_peak > 0) {
    tally.add("new gradients", static_cast<double>(planned.gradient_bytes_at_peak));
  }
  if (planned.temporary_bytes_at_peak > 0) {
    tally.add("the kernel's temporaries", static_cast<double>(planned.temporary_bytes_at_peak));
  }
  return std::format(
      "Live at the peak, {}:\n{}",
      planned.peak_op == kNone ? "at the step's end" : "in " + program.ops[planned.peak_op].label(),
      tally.print([](double bytes) { return format_bytes(static_cast<std::int64_t>(bytes)); }));
}

}  // namespace detail

std::ostream& operator<<(std::ostream& stream, const Report& report) {
  using detail::format_bytes;
  const auto row = [&](std::string_view label, const std::string& text) {
    stream << std::format("{:<16}{}\n", label, text);
  };
  if (report.budget_bytes) {
    row("Budget", format_bytes(*report.budget_bytes));
  }
  row("Predicted peak", format_bytes(report.peak_bytes));
  if (report.measured_peak_bytes > 0) {
    row("Measured peak", format_bytes(report.measured_peak_bytes));
  }
  row("Plain peak", format_bytes(report.plain_peak_bytes));
  row("Capture peak", format_bytes(report.capture_peak_bytes));
  row("Recomputed ops", std::format("{}, predicted to add {:.1f}% to the step's time",
                                    report.recomputed_ops, 100 * report.predicted_overhead));
  return stream << report.details
                << "Sizes are allocated tensor bytes. What an allocator reserves beyond them is "
                   "not limited.\n";
}

}  // namespace refleet
