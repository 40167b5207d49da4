// Says for which ops a capture infers the results' shapes, and does not run them (see op_runner.h).
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/sizes.h"

namespace refleet::detail {

/// By default, for none.
struct InferenceRule {
  /// The budget, or for a share what it comes to so far.
  [[nodiscard]] std::int64_t limit(std::int64_t plain_peak_so_far) const {
    return std::min(planned_bytes,
                    std::max(budget_bytes, percent_of(plain_peak_so_far, budget_percent)));
  }

  /// An op with no tensor over this size always runs.
  std::int64_t small_bytes = kUnlimitedBytes;
  /// Any other op is inferred if it has a tensor over this size, or would come near the limit.
  std::int64_t large_bytes = kUnlimitedBytes;
  std::int64_t budget_bytes = kUnlimitedBytes;
  double budget_percent = 0;
  /// Under "min", the peak of the step's plan, once it has one.
  std::int64_t planned_bytes = kUnlimitedBytes;
  /// The program will not be tiled, and must give the plain step's bits.
  bool is_exact = false;
  /// The budget is a share of the plain step's peak, which kernels' temporaries are part of.
  bool needs_temporaries = false;
};

}  // namespace refleet::detail
