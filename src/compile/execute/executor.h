// Runs a program's ops in the order of a schedule. Writes to inputs, new gradients and generator
// states take effect only at the end, so that a failed guard changes nothing.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "backend/memory_meter.h"
#include "ir/program.h"
#include "ir/schedule.h"

namespace refleet::detail {

/// A guard whose outcome differed from the captured one.
struct GuardMiss {
  OpId op = kNone;
  /// The outcome of each guard, up to and including the one that failed.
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
