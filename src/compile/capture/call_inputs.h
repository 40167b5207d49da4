#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/step_function.h>

#include <string>
#include <vector>

namespace refleet::detail {

/// A call's tensors as a program's inputs.
struct CallInputs {
  /// Throws CaptureError for an argument that a program cannot take.
  explicit CallInputs(const StepCall& call);

  /// Everything about the tensors that a program depends on.
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] bool is_rebased(std::size_t place) const {
    return place < tensors.size() && !tensors[place].is_same(originals[place]);
  }

  /// Each tensor once, the state first.
  std::vector<at::Tensor> originals;
  /// The same, but with a window in place of each argument that needs no gradient.
  std::vector<at::Tensor> tensors;
  /// Each argument's place among them.
  std::vector<int> arguments;
  /// The place of every tensor in the call, which shows those that are listed twice.
  std::vector<int> listed;
  c10::Device device = c10::kCPU;
};

}  // namespace refleet::detail
