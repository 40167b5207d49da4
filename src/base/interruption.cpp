#include "base/interruption.h"

#include <atomic>
#include <chrono>

#include "base/progress.h"

namespace refleet::detail {
namespace {

std::atomic<void (*)()> interruption_check = nullptr;
thread_local bool interruptions_held = false;

}  // namespace

void hold_interruptions(bool holds) {
  interruptions_held = holds;
}

bool holds_interruptions() {
  return interruptions_held;
}

void set_interruption_check(void (*check)()) {
  interruption_check = check;
}

void allow_interruption() {
  using Clock = std::chrono::steady_clock;
  // A check may have to wait for Python's GIL.
  constexpr std::chrono::milliseconds kInterval(100);
  thread_local Clock::time_point checked_at = Clock::now();
  if (interruptions_held || Clock::now() - checked_at <= kInterval) {
    return;
  }
  checked_at = Clock::now();
  ProgressLine::refresh();
  if (void (*check)() = interruption_check; check != nullptr) {
    check();
  }
}

}  // namespace refleet::detail
