// A running step in, a program out.
#pragma once

#include <refleet/detail/step_function.h>

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "capture/call_inputs.h"
#include "program/program.h"

namespace refleet::detail {

struct Capture {
  Program program;
  std::shared_ptr<const void> layout;
  std::string signature;
  std::int64_t plain_peak_bytes = 0;
  /// What the capture itself took.
  std::int64_t peak_bytes = 0;
};

/// Runs forward and backward, and leaves tensors, gradients and generators as they were, also when
/// it throws. `resident_bytes` is as for a MemoryMeter.
Capture capture(StepFunction& function, const CallInputs& inputs,
                std::span<const at::Generator> generators, std::int64_t resident_bytes);

}  // namespace refleet::detail
