// How long a rank waits for the others.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>
#include <thread>

namespace refleet::detail {

using Seconds = std::chrono::duration<double>;

/// `asked`, or else the variable REFLEET_TIMEOUT, or else the default. Throws
/// std::invalid_argument for a value that is out of range or no number.
[[nodiscard]] Seconds choose_timeout(std::optional<double> asked);

/// Ends the process with status 1, unless it is destroyed within the timeout. It guards calls that
/// block and cannot be interrupted. `activity` completes "timed out while ...".
class Watchdog {
 public:
  Watchdog(Seconds timeout, std::string_view activity);

 private:
  std::jthread thread_;
};

}  // namespace refleet::detail
