// Times captured ops again, so that their costs can be compared with those of ops that passes make.
// A capture runs with cold kernels and fresh pages, and under another load on the machine.
#pragma once

#include "compile/cost/op_profiler.h"
#include "ir/program.h"

namespace refleet::detail {

/// Profiles the slower ops, and scales the others' times by the typical change.
void retime(Program& program, OpProfiler& profiler);
/// Profiles only convolutions on the CPU, whose captured time includes generating their kernels.
void retime_convolutions(Program& program, OpProfiler& profiler);

}  // namespace refleet::detail
