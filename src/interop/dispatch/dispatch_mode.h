// The C++ counterpart of Python's TorchDispatchMode: a dispatcher fallback that hands each op of
// this thread to an observer, below autograd and autocast.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "interop/dispatch/op_callback.h"
#include "interop/dispatch/op_mode.h"
#include "interop/tensor/profiler_access.h"

namespace refleet::detail {

class OpObserver {
 public:
  virtual ~OpObserver() = default;
  /// Must run the op, by `op.redispatchBoxed(keys, &stack)`. Ops called from here are not shown.
  virtual void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) = 0;
};

/// Intercepts ops while it lives. A thread may have one at a time.
class DispatchMode {
 public:
  /// Only one capture may run at a time. It also sees threads that inherit its ThreadLocalState.
  enum class Purpose : std::uint8_t { kCapture, kBudget };

  DispatchMode(OpObserver& observer, Purpose purpose);
  DispatchMode(const DispatchMode&) = delete;
  DispatchMode& operator=(const DispatchMode&) = delete;
  ~DispatchMode();

  /// Keeps the fallback registered while the result lives. Registering takes milliseconds.
  [[nodiscard]] static std::shared_ptr<void> keep_registered();
  /// Whether this thread runs under a mode, paused or not.
  static bool is_open();
  /// Whether a PausedDispatchMode hides this thread's ops.
  static bool is_paused();
  /// Whether this thread runs under a capture's mode, paused or not.
  static bool is_capturing();
  /// How many stacks hold an observed op's arguments.
  static std::size_t stacks_per_call();

 private:
  Purpose purpose_;
  c10::impl::IncludeDispatchKeyGuard included_;
  /// Observers give ops tensors whose memory is forbidden.
  ProfilerAccess profiler_access_;
};

/// Hides the ops that run in its scope from the DispatchMode.
class PausedDispatchMode {
 public:
  PausedDispatchMode();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

/// A scope for our own tensor work. Its ops go straight to their kernels, past autograd, autocast,
/// DispatchMode, OpCallback and Python's dispatch modes.
class UnobservedScope {
  KernelScope kernels_;
  PausedDispatchMode paused_;
  c10::impl::ExcludeDispatchKeyGuard no_modes_{c10::python_ks};
  OpCallback no_listeners_{nullptr, /*isolated=*/true};
};

}  // namespace refleet::detail
