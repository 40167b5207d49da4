#include <refleet/detail/step_function.h>
#include <torch/csrc/autograd/variable.h>

namespace refleet::detail {

void StepFunction::backward(const at::Tensor& loss) {
  loss.backward();
}

bool StepFunction::has_post_accumulate_hooks(const at::Tensor& leaf) const {
  return torch::autograd::impl::post_acc_grad_hooks(leaf) != nullptr;
}

}  // namespace refleet::detail
