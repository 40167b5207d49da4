// The services that differ between the front ends, C++ and Python. Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

namespace refleet::detail {

/// The defaults serve C++. The Python bindings override them.
class FrontEnd {
 public:
  using Packer = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

  virtual ~FrontEnd() = default;
  /// Installs saved-tensor hooks while the result lives. `packer` returns the unpack function.
  [[nodiscard]] virtual std::shared_ptr<void> pack_saved_tensors(Packer packer);
  virtual void warn(const std::string& message) const;
  /// The user's source line that is running. Empty if it is not known.
  [[nodiscard]] virtual std::string location() const { return {}; }
  /// The name of the innermost module that is running. Empty if it is not known.
  [[nodiscard]] virtual std::string module() const { return {}; }
};

}  // namespace refleet::detail
