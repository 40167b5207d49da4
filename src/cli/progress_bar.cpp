#include "cli/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string>

#include "base/format.h"

namespace refleet::cli {

ProgressBar::ProgressBar(std::int64_t done, std::int64_t steps, std::int64_t tokens_per_step)
    : done_(done),
      steps_(steps),
      tokens_per_step_(tokens_per_step),
      on_terminal_(isatty(STDOUT_FILENO) != 0) {}

void ProgressBar::show(std::int64_t step, double loss) const {
  constexpr std::int64_t kWidth = 24;
  constexpr std::int64_t kLines = 10;
  const bool is_last = step == steps_;
  if (!on_terminal_ && step != done_ + 1 && !is_last &&
      step % std::max<std::int64_t>(steps_ / kLines, 1) != 0) {
    return;
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  const std::string filled(kWidth * step / steps_, '#');
  std::cout << format("[{:.<{}}] step {:>{}}/{}  loss {:.3f}  {:6.0f} tokens/s", filled, kWidth,
                      step, std::to_string(steps_).size(), steps_, loss,
                      static_cast<double>((step - done_) * tokens_per_step_) / elapsed.count())
            << (on_terminal_ && !is_last ? '\r' : '\n') << std::flush;
}

}  // namespace refleet::cli
