// Tells the user about long work: a progress line on a terminal, and lines for the log.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace refleet::detail {

/// While one lives, its thread shows a line on stderr, if that is a terminal. The line is erased
/// at the end. An object inside another does nothing.
class ProgressLine {
 public:
  /// Work that is not known to be long shows nothing for its first second.
  ProgressLine(std::string_view stage, bool is_long);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// These two do nothing if the thread has no line.
  static void set_stage(std::string_view stage);
  /// Renews the seconds that the line shows.
  static void refresh();

 private:
  bool is_outermost_;
};

enum class LogLevel : std::uint8_t { kDebug, kInfo };

/// Sets where the process's log lines go. Without a sink they are dropped.
void set_log_sink(void (*sink)(LogLevel level, const std::string& line));
void write_log(LogLevel level, const std::string& line);

}  // namespace refleet::detail
