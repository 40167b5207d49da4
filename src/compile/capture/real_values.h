// Gives the step's code true values where shape inference has left dummy ones, as for a check of
// the loss. The ops that were recorded so far then run as a program of their own, which can be
// tiled and so needs little memory.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "compile/capture/buffers.h"
#include "compile/capture/rng_states.h"

namespace refleet::detail {

/// Plans a program for a budget, or as small as it can, and runs it. Returns its outputs, or
/// nothing if a guard fails.
using Evaluator = std::function<std::optional<std::vector<at::Tensor>>(
    const Program& program, std::span<const at::Tensor> inputs, std::int64_t budget)>;

/// A tensor with dummy contents, and the value that it stands for.
struct DummyTensor {
  TensorRef ref;
  c10::Storage storage;
};

class RealValues {
 public:
  RealValues(const Program& program, const Buffers& buffers, RngStates& rng_states,
             const Evaluator& evaluate)
      : program_(program), buffers_(buffers), rng_states_(rng_states), evaluate_(evaluate) {}

  /// Writes the true values into the tensors, which must have memory. Returns false if it cannot.
  bool fill(std::span<const DummyTensor> dummies, std::int64_t budget);
  [[nodiscard]] int runs() const { return runs_; }

 private:
  const Program& program_;
  const Buffers& buffers_;
  RngStates& rng_states_;
  const Evaluator& evaluate_;
  int runs_ = 0;
};

}  // namespace refleet::detail
