#pragma once

#include "compile/passes/fusion/notes.h"
#include "ir/program.h"

namespace refleet::detail {

/// Joins elementwise ops, and without `exact` the reductions along their rows, into kernels that
/// pass over memory once. The kernels are ready to run, and have estimated times.
void fuse(Program& program, bool exact, FusionNotes& notes);

/// Attention's softmax on the CPU loses the passes that look for rows with every key masked.
void fuse_safe_softmax(Program& program);

}  // namespace refleet::detail
