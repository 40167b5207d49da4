// Saved-tensor hooks for C++, where torch offers none.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace refleet::detail {

/// Gives backward the tensor that was packed.
using Unpacker = std::function<at::Tensor()>;
/// Takes a tensor that autograd saves for backward.
using Packer = std::function<Unpacker(const at::Tensor&)>;

/// Hands the tensors that this thread saves to `packer` for as long as the result lives. The first
/// call installs an autograd engine of ours, so under Python the binding's own version is used.
[[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer);

}  // namespace refleet::detail
