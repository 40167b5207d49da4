#pragma once

#include "compile/passes/fusion/fusable.h"

namespace refleet::detail {

/// Makes one kernel with several results of nearby ones that touch the same large value, which is
/// then read once. Ops between them that need the first one's results move behind it.
void merge_kernels(Program& program, const Fusable& fusable);

}  // namespace refleet::detail
