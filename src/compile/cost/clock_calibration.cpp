#include "compile/cost/clock_calibration.h"

#include <ATen/ops/mm.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <atomic>
#include <limits>

namespace refleet::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// A step whose ops are all shorter is too small to spare the gauge's memory.
constexpr double kShortestGaugedSeconds = 5e-4;
constexpr std::chrono::milliseconds kReadingLasts(5);

double time_product() {
  constexpr int kSide = 192;
  constexpr int kRuns = 4;
  const at::Tensor matrix = at::ones({kSide, kSide}, at::kFloat);
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < kRuns; ++run) {
    const Clock::time_point start = Clock::now();
    at::mm(matrix, matrix);
    best = std::min(best, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

double ClockCalibration::at_first_speed(double seconds) {
  static std::atomic<double> first = 0;
  if (latest_ == 0 && seconds < kShortestGaugedSeconds) {
    return seconds;
  }
  if (Clock::now() - read_at_ > kReadingLasts) {
    latest_ = time_product();
    double none = 0;
    first.compare_exchange_strong(none, latest_);
    read_at_ = Clock::now();
  }
  return seconds * first / latest_;
}

}  // namespace refleet::detail
