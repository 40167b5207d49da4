#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace refleet {

/// The step does not fit the budget. A program has changed nothing; eager code has run to its end.
class BudgetError : public std::runtime_error {
 public:
  BudgetError(const std::string& message, std::int64_t smallest)
      : std::runtime_error(message), smallest_bytes(smallest) {}

  /// A budget that does fit.
  std::int64_t smallest_bytes;
};

/// The step cannot run as a program. The message names the cause and the way out. Nothing has been
/// changed.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace refleet
