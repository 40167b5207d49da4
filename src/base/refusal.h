// The exception for a step that does something which a capture cannot record.
#pragma once

#include <refleet/errors.h>

#include <string>
#include <string_view>

namespace refleet::detail {

/// Holds the cause and a remedy. The capture catches it and calls at() with the source line.
struct Refusal : std::runtime_error {
  Refusal(const std::string& cause, std::string_view what_to_do)
      : std::runtime_error(cause), remedy(what_to_do) {}

  [[nodiscard]] CaptureError at(const std::string& location) const {
    return CaptureError{"cannot capture the step: " + std::string(what()) +
                        (location.empty() ? "" : " (at " + location + ")") + ". " + remedy +
                        ", or run this step without compile."};
  }

  std::string remedy;
};

}  // namespace refleet::detail
