#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>

namespace refleet {

/// The plan of a compiled step, for the inputs that it saw last. Bytes count what the step holds
/// above what exists between steps.
struct Report {
  /// Empty with no budget, and with "min".
  std::optional<std::int64_t> budget_bytes;
  /// Predicted, for the plan and for the plain step.
  std::int64_t peak_bytes = 0;
  std::int64_t plain_peak_bytes = 0;
  /// Measured at the allocator, over the latest capture and the latest run (0 before the first).
  std::int64_t capture_peak_bytes = 0;
  std::int64_t measured_peak_bytes = 0;
  /// How many more ops run than in the plain step.
  std::int64_t recomputed_ops = 0;
  /// Their time as a share of the plain step's: 0.1 is a tenth slower.
  double predicted_overhead = 0;
  /// For people: what is recomputed, and what holds the peak.
  std::string details;
};

std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace refleet
