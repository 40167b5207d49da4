#pragma once

#include <ATen/Context.h>
#include <c10/core/Storage.h>

namespace refleet::detail {

/// Copies between such memory and a device may return before they have run.
inline bool is_pinned(const c10::Storage& storage) {
  return storage && storage.device().is_cpu() && storage.nbytes() > 0 &&
         at::globalContext().isPinnedPtr(storage.data());
}

}  // namespace refleet::detail
