// Predicts the shapes and strides of a call's results, which are needed before its queued work
// runs.
#pragma once

#include <memory>
#include <vector>

#include "interop/tensor/storages.h"
#include "simulated/call.h"

namespace refleet::simulated {

struct Layout {
  /// The tensors in here have no data.
  torch::jit::Stack results;
  /// For each tensor in `results`: the operand that it is, or -1 if it is new.
  std::vector<int> origins;
  /// Each operand's metadata after the call, since a kernel resizes `out`.
  std::vector<detail::TensorMeta> operands;
};

/// The layout that the CPU's kernel gives on zeros, once for each signature, since Meta kernels
/// often choose other strides. If the layout depends on values, this waits for the stream as CUDA
/// does. In counting mode, calls on large blocks get the Meta kernel's layout.
std::shared_ptr<const Layout> layout_of(const Call& call);

}  // namespace refleet::simulated
