// Makes times comparable that were taken at different moments.
#pragma once

#include <chrono>

namespace refleet::detail {

/// A shared or throttled processor changes its speed by half within seconds. This follows it by
/// timing one small matrix product.
class ClockCalibration {
 public:
  /// What something that has just taken `seconds` would have taken at the process's first reading.
  double at_first_speed(double seconds);

 private:
  double latest_ = 0;
  std::chrono::steady_clock::time_point read_at_;
};

}  // namespace refleet::detail
