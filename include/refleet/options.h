#pragma once

#include <refleet/budget.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <optional>

namespace refleet {

struct CompileOptions {
  Budget memory_budget{};
  /// False allows plans whose rounding differs from the plain step's. None does so yet.
  bool exact = true;
  DistributedStrategy strategy{};
  /// A program's second step captures again and must find the same ops and constants. This repeats
  /// that check every so many steps.
  std::optional<std::int64_t> verify_every{};
  /// False asks for a CaptureError when the step cannot be captured. True gives one as well, as
  /// there is nothing to fall back to yet.
  bool fallback = true;
};

}  // namespace refleet
