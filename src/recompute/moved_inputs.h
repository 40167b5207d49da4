// Moves a region's inputs out of the way until its replay. *Offloading* takes them off the device.
// *Partitioning* leaves each rank of a group one slice of an input that all of them share.
#pragma once

#include <refleet/detail/region_function.h>

#include <vector>

#include "recompute/region.h"

namespace refleet::detail {

bool moves_inputs(const RegionOptions& options);

/// Stores inputs as `options` asks, which must outlive the result. Empty if it asks for nothing.
/// Throws std::invalid_argument for an input that cannot move, or a partitioned one that differs.
InputKeeper input_mover(const std::vector<at::Tensor>& inputs, const RegionOptions& options);

/// Moves a contiguous tensor of bytes to page-locked host memory, or from the CPU to a file.
Unpacker offload(const at::Tensor& bytes);

}  // namespace refleet::detail
