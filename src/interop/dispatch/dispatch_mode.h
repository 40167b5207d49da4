// Shows every op that this thread runs to an observer, below autograd and autocast.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstddef>
#include <cstdint>
#include <memory>

namespace refleet::detail {

class OpObserver {
 public:
  virtual ~OpObserver() = default;
  /// Must run the op, by `op.redispatchBoxed(keys, &stack)`. Ops called from here are not shown.
  virtual void observe(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack& stack) = 0;
};

/// A thread may have one at a time.
class DispatchMode {
 public:
  /// Only one capture may run at a time. It also sees threads that inherit its ThreadLocalState.
  enum class Purpose : std::uint8_t { kCapture, kBudget };

  DispatchMode(OpObserver& observer, Purpose purpose);
  DispatchMode(const DispatchMode&) = delete;
  DispatchMode& operator=(const DispatchMode&) = delete;
  ~DispatchMode();

  /// While the result lives, taps may open again with no registering, which takes milliseconds.
  [[nodiscard]] static std::shared_ptr<void> keep_ready();
  /// Whether this thread runs under a capture's tap, paused or not.
  static bool is_capturing();
  /// How many stacks hold an observed op's arguments.
  static std::size_t stacks_per_call();

 private:
  Purpose purpose_;
  c10::impl::IncludeDispatchKeyGuard included_;
};

/// Hides the ops that run in its scope from the tap.
class PausedDispatchMode {
 public:
  PausedDispatchMode();

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

}  // namespace refleet::detail
