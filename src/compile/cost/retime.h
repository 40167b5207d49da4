// Puts a capture's times on one scale with those of the ops that passes make.
#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Times the dearer ops again with the prober, and scales the others' times as theirs changed. A
/// capture runs with cold kernels and fresh pages, and at another moment of a machine's load.
void retime(Program& program, OpProfiler& profiler);
/// Only convolutions on the CPU, whose captured time includes generating their kernels.
void retime_convolutions(Program& program, OpProfiler& profiler);

}  // namespace refleet::detail
