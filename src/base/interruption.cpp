#include "base/interruption.h"

#include <atomic>
#include <chrono>

namespace refleet::detail {
namespace {

std::atomic<void (*)()>& installed() {
  static std::atomic<void (*)()> check = nullptr;
  return check;
}

bool& is_held() {
  thread_local bool held = false;
  return held;
}

}  // namespace

void hold_interruptions(bool holds) {
  is_held() = holds;
}

bool holds_interruptions() {
  return is_held();
}

void set_interruption_check(void (*check)()) {
  installed() = check;
}

void allow_interruption() {
  using Clock = std::chrono::steady_clock;
  // A check may have to wait for Python's lock.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local Clock::time_point checked_at = Clock::now();
  if (void (*check)() = installed();
      check != nullptr && !is_held() && Clock::now() - checked_at > kInterval) {
    checked_at = Clock::now();
    check();
  }
}

}  // namespace refleet::detail
