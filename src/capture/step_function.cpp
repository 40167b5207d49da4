#include <refleet/detail/step_function.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "runtime/saved_tensors.h"

namespace refleet::detail {

void StepFunction::backward(const at::Tensor& loss) {
  loss.backward();
}

std::shared_ptr<void> StepFunction::pack_saved_tensors(Packer packer) {
  return detail::pack_saved_tensors(std::move(packer));
}

bool StepFunction::has_post_accumulate_hooks(const at::Tensor& leaf) const {
  return torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

void StepFunction::warn(const std::string& message) const {
  TORCH_WARN(message);
}

}  // namespace refleet::detail
