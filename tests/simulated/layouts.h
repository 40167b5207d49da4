// The results of a call that has yet to run.
#pragma once

#include <memory>
#include <vector>

#include "interop/tensor/storages.h"
#include "simulated/call.h"

namespace refleet::simulated {

struct Layout {
  /// Its tensors have no data.
  torch::jit::Stack results;
  /// For each tensor in `results`: the operand that it is, or -1 if it is new.
  std::vector<int> origins;
  /// Of each operand afterwards, since a kernel resizes `out`.
  std::vector<detail::TensorMeta> operands;
};

/// The CPU kernel's, from one run on zeros for each signature; Meta kernels often choose other
/// strides. Where that depends on values, it waits for the stream as CUDA does. What is only
/// counted has the Meta kernel's.
std::shared_ptr<const Layout> layout_of(const Call& call);

}  // namespace refleet::simulated
