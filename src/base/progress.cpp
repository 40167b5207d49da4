#include "base/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <optional>

#include "base/format.h"

namespace refleet::detail {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";

struct ShownProgress {
  std::string stage;
  bool is_long = false;
  bool is_drawn = false;
  std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
};

/// Empty unless the thread has a line and a terminal for it.
thread_local std::optional<ShownProgress> shown_progress;
std::atomic<void (*)(LogLevel, const std::string&)> log_sink = nullptr;

bool has_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

void write_to_terminal(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stderr);
  std::fflush(stderr);
}

}  // namespace

ProgressLine::ProgressLine(std::string_view stage, bool is_long)
    : is_outermost_(!shown_progress && has_terminal()) {
  if (is_outermost_) {
    shown_progress = ShownProgress{.is_long = is_long};
    set_stage(stage);
  }
}

ProgressLine::~ProgressLine() {
  if (!is_outermost_) {
    return;
  }
  if (shown_progress && shown_progress->is_drawn) {
    write_to_terminal(kEraseLine);
  }
  shown_progress.reset();
}

void ProgressLine::set_stage(std::string_view stage) {
  if (shown_progress) {
    shown_progress->stage = stage;
    refresh();
  }
}

void ProgressLine::refresh() {
  if (!shown_progress) {
    return;
  }
  const std::chrono::duration<double> taken =
      std::chrono::steady_clock::now() - shown_progress->start;
  if (!shown_progress->is_long && taken.count() < 1) {
    return;
  }
  std::string line = format("refleet: {} ({:.1f} s)", shown_progress->stage, taken.count());
  // A line that wraps could not be erased.
  if (winsize size{}; ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    line = line.substr(0, size.ws_col - 1);
  }
  write_to_terminal(format("{}{}", kEraseLine, line));
  shown_progress->is_drawn = true;
}

void set_log_sink(void (*sink)(LogLevel, const std::string&)) {
  log_sink = sink;
}

void write_log(LogLevel level, const std::string& line) {
  if (const auto sink = log_sink.load(); sink != nullptr) {
    sink(level, line);
  }
}

}  // namespace refleet::detail
