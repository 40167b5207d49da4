// Takes apart ops whose results are wanted at different times, or that hold more than they need.
#pragma once

#include "program/prober.h"
#include "program/program.h"

namespace refleet::detail {

/// A convolution's input and weight gradients become two ops, so that the second can wait.
void split_convolutions(Program& program, Prober& prober);

/// Training-mode batch norm on the CPU becomes its statistics, and an elementwise op that can be
/// fused and cheaply repeated. Rounding may differ.
void split_batch_norms(Program& program, Prober& prober);

/// Layer norm's gradient for its input becomes an op of its own, which can be fused.
void split_layer_norms(Program& program);

/// Kernels that take only the shape of an operand no longer keep its value alive.
void drop_unread_operands(Program& program);

}  // namespace refleet::detail
