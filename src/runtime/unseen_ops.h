#pragma once

#include "runtime/op_mode.h"
#include "runtime/op_tap.h"
#include "runtime/op_watch.h"

namespace refleet::detail {

/// In its scope ops go straight to their kernels, past taps, watches and Python's dispatch modes.
class UnseenOps {
  KernelScope kernels_;
  PausedTap paused_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{c10::python_ks};
  OpWatch unwatched_{nullptr, /*isolated=*/true};
};

}  // namespace refleet::detail
