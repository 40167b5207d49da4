// Saved-tensor hooks through Python's own engine.
#pragma once

#include <memory>

#include "interop/autograd/saved_tensors.h"

namespace refleet::python {

/// As detail::pack_saved_tensors(). An empty unpacker raises `refleet._errors.ReplayComplete`.
[[nodiscard]] std::shared_ptr<void> pack_saved_tensors(detail::Packer packer);

}  // namespace refleet::python
