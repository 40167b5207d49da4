// How kernels reach the simulated device.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <span>

namespace refleet::simulated {

/// Counts one launch that touches each of `tensors` once, and queues `work` on the current stream.
/// List a tensor twice if it is both read and written. In counting mode `work` is dropped if any
/// of them is in a large block.
///
/// As for a real kernel, take the data pointers before the launch; inside `work` they are plain
/// host memory. A tensor that `work` captured would stay allocated until the stream ran.
void launch(std::span<const at::Tensor> tensors, std::function<void()> work);

struct Cost {
  std::int64_t bytes = 0;
  std::int64_t flops = 0;
  /// A copy between the host and the device.
  bool crosses_bus = false;
};

/// launch() for a kernel that knows its own cost. `work` must hold the memory that it uses.
void submit(const Cost& cost, bool is_computed, std::function<void()> work);

/// The bytes of distinct elements: a broadcast dimension counts once, and an undefined tensor not.
std::int64_t bytes_of(std::span<const at::Tensor> tensors);
bool are_computed(std::span<const at::Tensor> tensors);

/// A CPU tensor over the same memory, for queued work. It does not keep the block allocated.
at::Tensor on_host(const at::Tensor& tensor, bool is_written = false);

}  // namespace refleet::simulated
