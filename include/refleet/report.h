#pragma once

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>

namespace refleet {
namespace detail {
class PlanSummary;
}

/// The latest plan of a compiled step, or the latest step under a memory budget. Bytes count what
/// the step holds above what exists between steps.
struct Report {
  /// Empty with no budget, and with "min".
  std::optional<std::int64_t> budget_bytes;
  /// Predicted, for the plan and for the plain step. With no program, both come from the run.
  std::int64_t peak_bytes = 0;
  std::int64_t plain_peak_bytes = 0;
  /// Measured at the allocator, over the latest capture and the latest run (0 before the first).
  std::int64_t capture_peak_bytes = 0;
  std::int64_t measured_peak_bytes = 0;
  /// How many runs of ops are repeats.
  std::int64_t recomputed_ops = 0;
  /// The extra time as a share of the plain step's: 0.1 is a tenth slower, -0.1 a tenth faster.
  double predicted_overhead = 0;
  /// For people: what is recomputed, and what holds the peak.
  std::string details;
  /// Not a public interface.
  std::shared_ptr<const detail::PlanSummary> plan;

  /// One self-contained page. It plans other budgets for it, which takes some seconds.
  void save_html(const std::filesystem::path& path) const;
};

std::ostream& operator<<(std::ostream& stream, const Report& report);

}  // namespace refleet
