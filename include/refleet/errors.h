// The exceptions that refleet adds to the standard ones.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace refleet {

/// The step does not fit its budget. A compiled step has changed nothing. Code under
/// memory_budget() has run to its end.
class BudgetError : public std::runtime_error {
 public:
  BudgetError(const std::string& message, std::int64_t smallest)
      : std::runtime_error(message), smallest_bytes(smallest) {}

  /// The smallest budget found that does fit, in bytes.
  std::int64_t smallest_bytes;
};

/// The step cannot be captured, and nothing has changed. The message gives the cause and a remedy.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace refleet
