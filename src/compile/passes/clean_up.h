// Removes work that changes no result.
#pragma once

#include "ir/program.h"

namespace refleet::detail {

/// Guards, draws and checks stay.
void dce(Program& program);

/// Only within forward or within backward: a repeat across them is the user's own recomputation.
void cse(Program& program);

/// A guard on a device whose operand depends on no input gets that operand as a constant on the
/// host, and so waits for nothing.
void fold_guards(Program& program);

/// Computes small results that depend on no input now. Larger ones would hold memory between steps.
void fold_constants(Program& program);

}  // namespace refleet::detail
