// Runs a scheduled program on ATen's kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "backend/memory_meter.h"
#include "ir/program.h"
#include "ir/schedule.h"

namespace refleet::detail {

struct GuardMiss {
  OpId op = kNone;
  /// What each guard showed, up to and including the one that failed.
  std::vector<std::string> outcomes;
};

/// Takes the gradients, and starts the collectives, that the schedule marks for it. Neither comes
/// before the last guard.
struct GradientSink {
  std::function<void(int weight, const at::Tensor& gradient)> add;
  std::function<void(int bucket)> reduce;
};

/// Returns the program's outputs, after adding to the inputs' gradients and storing what the step
/// writes; or the first guard that failed, with nothing changed.
std::variant<std::vector<at::Tensor>, GuardMiss> execute(const Program& program,
                                                         const Schedule& schedule,
                                                         std::span<const at::Tensor> inputs,
                                                         const GradientSink& sink,
                                                         MemoryMeter& meter);

}  // namespace refleet::detail
