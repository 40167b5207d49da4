#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace refleet {

/// No plan was found that fits the budget. Nothing has been changed.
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
