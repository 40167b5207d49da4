// A running step in, a program out.
#pragma once

#include <refleet/detail/step_function.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "backend/memory_meter.h"
#include "compile/capture/call_inputs.h"
#include "ir/program.h"

namespace refleet::detail {

struct Capture {
  Program program;
  std::shared_ptr<const void> layout;
  std::string signature;
  std::int64_t plain_peak_bytes = 0;
  /// What the capture itself took.
  std::int64_t peak_bytes = 0;
};

struct CaptureOptions {
  /// Those that the step may draw from, beside the default ones.
  std::vector<at::Generator> generators;
  /// As for a MemoryMeter.
  std::int64_t resident_bytes = 0;
  /// As for a Sketcher.
  std::int64_t large_bytes = kUnlimitedBytes;
  /// A program that this capture is likely to find again.
  const Program* earlier = nullptr;
};

/// Throws std::invalid_argument for a loss that backward cannot start from.
void require_trainable(const at::Tensor& loss);

/// Runs forward and backward, and leaves tensors, gradients and generators as they were, also when
/// it throws.
Capture capture(StepFunction& function, const CallInputs& inputs, const CaptureOptions& options);

}  // namespace refleet::detail
