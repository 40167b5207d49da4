#pragma once

#include <chrono>
#include <cstdint>

namespace refleet::cli {

/// Redraws one line on a terminal. Elsewhere it prints about ten lines in all.
class ProgressBar {
 public:
  /// `done` steps were taken before.
  ProgressBar(std::int64_t done, std::int64_t steps, std::int64_t tokens_per_step);

  /// Steps count from 1.
  void show(std::int64_t step, double loss) const;

 private:
  std::int64_t done_;
  std::int64_t steps_;
  std::int64_t tokens_per_step_;
  bool on_terminal_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace refleet::cli
