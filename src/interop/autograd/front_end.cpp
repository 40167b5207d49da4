#include <refleet/detail/front_end.h>

#include <utility>

#include "interop/autograd/saved_tensors.h"

namespace refleet::detail {

std::shared_ptr<void> FrontEnd::pack_saved_tensors(Packer packer) {
  return detail::pack_saved_tensors(std::move(packer));
}

void FrontEnd::warn(const std::string& message) const {
  TORCH_WARN(message);
}

}  // namespace refleet::detail
