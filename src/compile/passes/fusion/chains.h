#pragma once

#include "compile/passes/fusion/fusable.h"

namespace refleet::detail {

/// Computes values inside the kernels that read them, so that they are never stored. A value that
/// follows from one large tensor is computed again in each kernel that needs it.
void fuse_chains(Program& program, const Fusable& fusable);

}  // namespace refleet::detail
