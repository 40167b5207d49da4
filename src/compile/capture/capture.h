// Capturing: runs a step's forward and backward once, and records its ops as a program.
#pragma once

#include <c10/core/GradMode.h>
#include <refleet/detail/step_function.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "compile/capture/call_inputs.h"
#include "compile/capture/inference_rule.h"
#include "compile/capture/real_values.h"
#include "ir/program.h"

namespace refleet::detail {

struct Capture {
  Program program;
  /// As in Returned.
  std::shared_ptr<const void> layout;
  std::string signature;
  /// The peak memory of the uncompiled step, and of the capture itself.
  std::int64_t plain_peak_bytes = 0;
  std::int64_t peak_bytes = 0;
  /// What InferenceRule::small_bytes had to be. Another capture of the step can start with it.
  std::int64_t small_bytes = 0;
  /// Why the capture had to do without one of its ways to save memory, or "".
  std::string hindrance;
};

struct CaptureOptions {
  /// Generators that the step may use, besides the default ones.
  std::vector<at::Generator> generators;
  /// As for a MemoryMeter.
  std::int64_t resident_bytes = 0;
  InferenceRule inference;
  Evaluator evaluate;
  /// A program that this capture is likely to find again, which lets it skip kernels; or null.
  const Program* earlier = nullptr;
};

/// Whether a step that is called now runs forward alone, as under no_grad and inference mode.
inline bool is_evaluating() {
  return !c10::GradMode::is_enabled();
}

/// Throws std::invalid_argument for a loss that backward cannot start from.
void require_trainable(const at::Tensor& loss);

/// Runs forward and backward, and leaves tensors, gradients and generators as they were, also when
/// it throws.
Capture capture(StepFunction& function, const CallInputs& inputs, const CaptureOptions& options);

}  // namespace refleet::detail
