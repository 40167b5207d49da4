// For tests that write programs as text.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/execute/executor.h"

namespace refleet::detail {

/// Runs each op once, and returns the outputs.
inline std::vector<at::Tensor> run_in_order(const Program& program,
                                            std::span<const at::Tensor> inputs) {
  Schedule schedule;
  for (OpId id = 0; id < std::ssize(program.ops); ++id) {
    schedule.push_back({.op = id});
  }
  const auto meter = MemoryMeter::start(program.device, kUnlimitedBytes);
  return std::get<std::vector<at::Tensor>>(execute(program, schedule, inputs, {}, *meter));
}

inline std::vector<std::string> split(std::string_view text, std::string_view separator) {
  std::vector<std::string> parts;
  for (std::size_t end = 0; end != std::string_view::npos;
       text.remove_prefix(std::min(end, text.size()))) {
    end = text.find(separator);
    parts.emplace_back(text.substr(0, end));
    end += end == std::string_view::npos ? 0 : separator.size();
  }
  return parts;
}

}  // namespace refleet::detail
