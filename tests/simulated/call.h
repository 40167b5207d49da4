// The simulated device runs most ops with the CPU's kernel. A Call moves their arguments across.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace refleet::simulated {

/// An op that the device leaves to the CPU's kernel, with its arguments.
struct Call {
  struct Operand {
    at::Tensor tensor;
    bool is_read = false;
    bool is_written = false;
  };

  /// Throws if a CPU tensor is among the arguments where CUDA allows none.
  Call(const c10::OperatorHandle& handle, torch::jit::Stack values);

  /// The arguments for another device, with `substitutes` in the places of the operands.
  [[nodiscard]] torch::jit::Stack arguments_for(c10::Device device,
                                                const std::vector<at::Tensor>& substitutes,
                                                std::uint64_t seed = 0) const;

  c10::OperatorHandle op;
  torch::jit::Stack arguments;
  /// The device's tensors among the arguments, each once.
  std::vector<Operand> operands;
  std::optional<int> generator_position;
};

/// `value` with each defined tensor in it replaced, in order.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& replace);
std::vector<at::Tensor> tensors_in(const torch::jit::Stack& values);

}  // namespace refleet::simulated
