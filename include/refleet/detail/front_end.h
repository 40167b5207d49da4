// What the core needs of the language that the user's code is in. Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>

namespace refleet::detail {

/// As it stands, it serves C++.
class FrontEnd {
 public:
  using Packer = std::function<std::function<at::Tensor()>(const at::Tensor&)>;

  virtual ~FrontEnd() = default;
  /// Hands saved tensors to `packer` for as long as the result lives.
  [[nodiscard]] virtual std::shared_ptr<void> pack_saved_tensors(Packer packer);
  virtual void warn(const std::string& message) const;
  /// The user's source line that is running. Empty if it is not known.
  [[nodiscard]] virtual std::string location() const { return {}; }
  /// The name of the innermost module that is running. Empty if it is not known.
  [[nodiscard]] virtual std::string module() const { return {}; }
};

}  // namespace refleet::detail
