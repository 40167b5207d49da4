// The reentrant way: one autograd node for a whole region, which replays it and runs its backward.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "recompute/region.h"

namespace refleet::detail {

/// Runs the region with autograd on, so that it takes the plain path and its results have the plain
/// flags, and then replaces its graph. The node's edges are all that left that graph, so weights
/// and captured tensors get their gradients as inputs do.
std::vector<at::Tensor> run_reentrant(const std::shared_ptr<Region>& region,
                                      const std::vector<at::Tensor>& inputs,
                                      const InputKeeper& keeper);

}  // namespace refleet::detail
