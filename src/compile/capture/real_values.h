// Gives the step's code true values where a capture has left dummy ones, as for a check of the
// loss. The ops that were recorded so far then run as a program of their own, which can be tiled
// and so needs little memory.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/capture/rng_states.h"

namespace refleet::detail {

/// Plans a program for a budget, or as small as it can, and runs it. Returns its outputs, or
/// nothing if a guard fails.
using Evaluator = std::function<std::optional<std::vector<at::Tensor>>(
    const Program& program, std::span<const at::Tensor> inputs, std::int64_t budget)>;

using ComputedValues = std::unordered_map<ValueId, c10::Storage>;

/// All the value's bytes.
TensorRef whole_value(const Program& program, ValueId value);

/// Runs the ops that the values need, from the generators' present states, and changes nothing.
/// The result also has the single numbers that were computed on the way. Those in `known` are not
/// computed again.
std::optional<ComputedValues> compute_values(const Program& program,
                                             std::span<const Source> sources,
                                             std::span<const ValueId> values,
                                             const Evaluator& evaluate, std::int64_t budget,
                                             const ComputedValues& known = {});

/// Computes values for the capture that is running.
class RealValues {
 public:
  RealValues(const Program& program, const Buffers& buffers, RngStates& rng_states,
             const Evaluator& evaluate)
      : program_(program), buffers_(buffers), rng_states_(rng_states), evaluate_(evaluate) {}

  /// As compute_values(). Returns nothing if that fails, or has been needed too often.
  std::optional<ComputedValues> compute(std::span<const ValueId> values, std::int64_t budget);
  [[nodiscard]] bool has_run() const { return runs_ > 0; }

 private:
  const Program& program_;
  const Buffers& buffers_;
  RngStates& rng_states_;
  const Evaluator& evaluate_;
  /// The code often looks at its loss more than once.
  ComputedValues scalars_;
  int runs_ = 0;
};

}  // namespace refleet::detail
