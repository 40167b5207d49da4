// Takes apart ops whose results are wanted at different times, or that hold more than they need.
#pragma once

#include "program/prober.h"
#include "program/program.h"

namespace refleet::detail {

/// A convolution's input and weight gradients become two ops, so that the second can wait.
void split_convolutions(Program& program, Prober& prober);

/// Kernels that take only the shape of an operand no longer keep its value alive.
void drop_unread_operands(Program& program);

}  // namespace refleet::detail
