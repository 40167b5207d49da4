// The thread and process settings that affect kernels, so that an op can be replayed as it ran.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>
#include <string>

namespace refleet::detail {

struct OpMode {
  static OpMode current(c10::DeviceType device, c10::DispatchKeySet keys);

  /// Runs the op as it ran in this mode. The caller holds a KernelScope.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;

  /// Some kernels return a workspace for backward only if this is on.
  bool grad_enabled = false;
  /// Autocast leaves most ops alone, but still applies to the ops that their kernels call.
  std::optional<c10::ScalarType> autocast;
  c10::DeviceType device = c10::kCPU;
  c10::DispatchKeySet keys;
};

/// Turns autograd and autocast off, so that ops reach their kernels as they are.
class KernelScope {
 public:
  KernelScope();

 private:
  c10::AutoGradMode grad_mode_;
  c10::impl::ExcludeDispatchKeyGuard excluded_;
};

/// Empties autocast's cache of weight casts on entry and on exit.
class FreshAutocastCache {
 public:
  FreshAutocastCache();
  FreshAutocastCache(const FreshAutocastCache&) = delete;
  FreshAutocastCache& operator=(const FreshAutocastCache&) = delete;
  ~FreshAutocastCache();
};

/// The process-wide settings that kernels read: threads, precision, the choice of libraries.
using KernelSettings = std::array<int, 8>;
KernelSettings current_kernel_settings(c10::DeviceType device);

/// Every setting of the thread and the process that can change which ops a step runs.
std::string describe_settings(c10::DeviceType device);

}  // namespace refleet::detail
