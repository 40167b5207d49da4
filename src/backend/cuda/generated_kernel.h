#pragma once

#include "backend/backend.h"

namespace refleet::detail {

/// Each source is compiled once in a process, and compared with ATen's ops before its first use.
c10::intrusive_ptr<FusedKernel> make_generated_kernel(FusedExpr expr, c10::Device device,
                                                      Compiler compiler);

}  // namespace refleet::detail
