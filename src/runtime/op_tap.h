// Shows every op that this thread runs to an observer, below autograd and autocast.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstddef>
#include <vector>

namespace refleet::detail {

class OpObserver {
 public:
  virtual ~OpObserver() = default;
  /// Must run the op, by `op.redispatchBoxed(keys, &stack)`. Ops called from here are not shown.
  virtual void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) = 0;
};

/// The kernels behind a tap are registered for the whole process, so only one may exist at a time.
/// Threads that inherit this one's ThreadLocalState are tapped too.
class OpTap {
 public:
  explicit OpTap(OpObserver& observer);
  OpTap(const OpTap&) = delete;
  OpTap& operator=(const OpTap&) = delete;
  ~OpTap();

  /// Whether this thread runs under a tap, paused or not.
  static bool is_open();
  /// How many ops the dispatcher knows. A tap cannot show those that are defined after it opened.
  static std::size_t known_ops();

 private:
  std::vector<c10::RegistrationHandleRAII> kernels_;
  c10::impl::IncludeDispatchKeyGuard included_;
};

/// Hides the ops that run in its scope from the tap.
class PausedTap {
 public:
  PausedTap();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

}  // namespace refleet::detail
