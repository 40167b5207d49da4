#pragma once

#include "backend/backend.h"

namespace refleet::detail {

/// For the CPU, where it needs no compiler: each node is a loop over a small block of elements.
c10::intrusive_ptr<FusedKernel> make_interpreted_kernel(FusedExpr expr);

}  // namespace refleet::detail
