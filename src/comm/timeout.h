// Limits how long a rank waits for the others, so that a dead rank does not hang the job.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>
#include <thread>

namespace refleet::detail {

using Seconds = std::chrono::duration<double>;

/// Returns `asked`, or else $REFLEET_TIMEOUT, or else 600 s. Throws std::invalid_argument for a
/// value that is out of range or not a number.
[[nodiscard]] Seconds choose_timeout(std::optional<double> asked);

/// Guards a blocking call that cannot be interrupted: ends the process with status 1 unless it is
/// destroyed within the timeout. `activity` completes the message "timed out while ...".
class Watchdog {
 public:
  Watchdog(Seconds timeout, std::string_view activity);

 private:
  std::jthread thread_;
};

}  // namespace refleet::detail
