// Takes normalisations apart, so that their elementwise parts can be fused and cheaply repeated.
#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Training-mode batch norm becomes its statistics, and elementwise ops. If `exact`, that happens
/// only where a sample shows that they keep ATen's bits.
void split_batch_norms(Program& program, OpProfiler& profiler, bool exact);

/// Layer norm's gradient for its input becomes an op of its own.
void split_layer_norms(Program& program);

}  // namespace refleet::detail
