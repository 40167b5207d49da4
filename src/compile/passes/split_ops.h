// Takes apart ops whose results are wanted at different times, or that hold more than they need.
#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// A convolution's input and weight gradients become two ops, so that the second can wait.
void split_convolutions(Program& program, OpProfiler& profiler);

/// Kernels that take only the shape of an operand no longer keep its value alive.
void drop_unread_operands(Program& program);

}  // namespace refleet::detail
