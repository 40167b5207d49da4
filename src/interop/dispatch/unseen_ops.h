#pragma once

#include "interop/dispatch/dispatch_mode.h"
#include "interop/dispatch/op_callback.h"
#include "interop/dispatch/op_mode.h"

namespace refleet::detail {

/// In its scope ops go straight to their kernels, past taps, watches and Python's dispatch modes.
class UnseenOps {
  KernelScope kernels_;
  PausedDispatchMode paused_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{c10::python_ks};
  OpCallback unwatched_{nullptr, /*isolated=*/true};
};

}  // namespace refleet::detail
