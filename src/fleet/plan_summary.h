// What a plan does, summed up for the report's text and its page.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "passes/budget_pass.h"

namespace refleet::detail {

struct SummaryRow {
  std::string label;
  int count = 0;
  double amount = 0;
};

/// The largest amounts first. Rows past `most` become one.
using Summary = std::vector<SummaryRow>;

/// In seconds, by kind of op, or by module.
Summary summarize_recomputed(const PlannedProgram& planned, std::size_t most, bool by_module);
/// In bytes.
Summary summarize_peak(const PlannedProgram& planned, std::size_t most, bool by_module);
/// By module, in the bytes that the values would take unpacked.
Summary summarize_packed(const PlannedProgram& planned, std::size_t most);
/// For each region its modules, its tiles, and the bytes of its largest value in one tile.
Summary summarize_tiled(const PlannedProgram& planned, std::size_t most);

/// As in "in aten::mm (model.py:12)".
std::string describe_peak_place(const PlannedProgram& planned);

}  // namespace refleet::detail
