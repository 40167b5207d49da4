// The exceptions that refleet adds to the standard ones.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace refleet {

/// BudgetError means that the step does not fit its budget. A compiled step has changed nothing.
/// Code under memory_budget() has run to its end.
class BudgetError : public std::runtime_error {
 public:
  BudgetError(const std::string& message, std::int64_t smallest)
      : std::runtime_error(message), smallest_bytes(smallest) {}

  /// In bytes: the smallest budget found that a plan fits, or under memory_budget() one to try
  /// next.
  std::int64_t smallest_bytes;
};

/// CaptureError means that the step cannot be captured. A capture that fails has changed nothing,
/// but a program that fails while it runs may already have added to gradients that existed. The
/// message gives the cause and a remedy.
class CaptureError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace refleet
