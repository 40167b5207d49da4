// The tensors of one call of a compiled step, as the inputs of a program.
#pragma once

#include <refleet/detail/step_function.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/program.h"

namespace refleet::detail {

struct CallInputs {
  /// Throws CaptureError for an argument that a program cannot take.
  explicit CallInputs(const StepCall& call);

  /// Everything about the tensors that a program depends on, as part of a cache key.
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] bool is_rebased(std::size_t place) const {
    return place < tensors.size() && !tensors[place].is_same(originals[place]);
  }

  /// The program's inputs: these tensors, then the ones that it captured. Nothing if one of those
  /// is gone or has changed.
  [[nodiscard]] std::optional<std::vector<at::Tensor>> bind(const Program& program) const;
  /// Throws CaptureError if the program writes an argument that shares memory with another input,
  /// since it would treat the two as independent.
  void require_separate_writes(const Program& program, std::span<const at::Tensor> inputs) const;
  /// After a run: tells autograd which tensors were written, and moves the gradients of rebased
  /// inputs to the originals.
  void update_originals(const Program& program, std::span<const at::Tensor> inputs) const;

  /// Each tensor once, StepCall::state first.
  std::vector<at::Tensor> originals;
  /// The same, but each argument that needs no gradient is rebased to offset 0 of its own storage.
  std::vector<at::Tensor> tensors;
  /// Each argument's index in `tensors`.
  std::vector<int> arguments;
  /// The index of every tensor in the call, which shows those that are listed twice.
  std::vector<int> listed;
  c10::Device device = c10::kCPU;
};

}  // namespace refleet::detail
