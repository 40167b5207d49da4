#include "comm/timeout.h"

#include <charconv>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string>

#include "base/format.h"

namespace refleet::detail {
namespace {

constexpr Seconds kDefaultTimeout{600};
/// torch counts whole milliseconds, in places in 32 bits, and takes 0 to mean for ever.
constexpr double kMinTimeout = 0.001;
constexpr double kMaxTimeout = 1'000'000;

Seconds checked_timeout(double seconds, std::string_view name, std::string_view as_given) {
  if (seconds >= kMinTimeout && seconds <= kMaxTimeout) {
    return Seconds(seconds);
  }
  throw std::invalid_argument(
      format("{} must be a number of seconds from {} to {:.0f}, not '{:.40}'", name, kMinTimeout,
             kMaxTimeout, as_given));
}

}  // namespace

Seconds choose_timeout(std::optional<double> asked) {
  if (asked) {
    return checked_timeout(*asked, "the timeout", format("{}", *asked));
  }
  const char* variable = std::getenv("REFLEET_TIMEOUT");
  if (variable == nullptr) {
    return kDefaultTimeout;
  }
  const std::string_view text = variable;
  double seconds = 0;
  const char* stop = std::from_chars(text.begin(), text.end(), seconds).ptr;
  return checked_timeout(stop == text.end() ? seconds : 0, "REFLEET_TIMEOUT", text);
}

Watchdog::Watchdog(Seconds timeout, std::string_view activity) {
  std::string message = format(
      "refleet: timed out after {:g} s while {}: a rank has died or is stuck. Look for an error in "
      "the other ranks' output; if one is only slow, raise init's timeout.\n",
      timeout.count(), activity);
  thread_ = std::jthread([timeout, message = std::move(message)](const std::stop_token& done) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any().wait_for(lock, done, timeout, [] { return false; });
    if (!done.stop_requested()) {
      std::fputs(message.c_str(), stderr);
      // Not exit(), whose destructors would free what the blocked thread is using.
      std::_Exit(EXIT_FAILURE);
    }
  });
}

}  // namespace refleet::detail
