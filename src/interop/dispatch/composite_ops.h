#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace refleet::detail {

/// Whether the call only calls other ops, each of which autograd sees by itself.
inline bool is_only_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet backends(c10::DispatchKeySet::FULL_AFTER,
                                     c10::DispatchKey::BackendSelect);
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey((keys & backends).highestPriorityTypeId()) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd);
}

}  // namespace refleet::detail
