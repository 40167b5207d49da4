// Saved-tensor hooks for C++. They let us store the tensors that autograd saves for backward in our
// own way; torch offers them only in Python.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>

namespace refleet::detail {

/// Gives backward the tensor that was packed.
using Unpacker = std::function<at::Tensor()>;
/// Takes a tensor that autograd saves for backward.
using Packer = std::function<Unpacker(const at::Tensor&)>;

/// Repeats autograd's check for in-place changes to a saved tensor, which hooks turn off.
class SavedVersion {
 public:
  explicit SavedVersion(const at::Tensor& tensor)
      : counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        version_(counter_.current_version()) {}

  [[nodiscard]] bool is_current() const { return counter_.current_version() == version_; }
  void check() const {
    TORCH_CHECK(is_current(),
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: a saved tensor is at version ",
                counter_.current_version(), "; expected version ", version_);
  }

  /// Gives the unpacked tensor the saved one's version counter, since it may be saved in turn.
  void share_with(const at::Tensor& tensor) const {
    tensor.unsafeGetTensorImpl()->set_version_counter(counter_);
  }

 private:
  c10::VariableVersion counter_;
  std::uint32_t version_;
};

/// The Packer that keeps the tensor in memory, as autograd does with no hooks.
inline Unpacker keep_saved_tensor(const at::Tensor& tensor) {
  return [data = tensor.tensor_data(), version = SavedVersion(tensor)] {
    version.check();
    return data;
  };
}

/// Hands the tensors that this thread saves to `packer` for as long as the result lives. The first
/// call installs an autograd engine of ours, so under Python the binding's own version is used.
[[nodiscard]] std::shared_ptr<void> pack_saved_tensors(Packer packer);

bool is_backward_running();

}  // namespace refleet::detail
