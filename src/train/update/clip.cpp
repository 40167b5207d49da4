#include "train/update/clip.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>

namespace refleet::detail {

at::Tensor total_norm(const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> wide;
  std::vector<at::Tensor> narrow;
  for (const at::Tensor& gradient : gradients) {
    (c10::isReducedFloatingType(gradient.scalar_type()) ? narrow : wide)
        .push_back(gradient.is_sparse() ? gradient.coalesce()._values() : gradient);
  }
  std::vector<at::Tensor> norms = wide.empty() ? wide : at::_foreach_norm(wide, 2);
  if (!narrow.empty()) {
    const std::vector<at::Tensor> more = at::_foreach_norm(narrow, 2, at::kFloat);
    norms.insert(norms.end(), more.begin(), more.end());
  }
  return at::linalg_vector_norm(at::stack(norms), 2);
}

void clip(const std::vector<at::Tensor>& gradients, const at::Tensor& norm, double max_norm) {
  constexpr double kAgainstZero = 1e-6;
  const at::Tensor factor = norm.add(kAgainstZero).reciprocal().mul(max_norm).clamp_max(1.0);
  // Only on the CPU can we look without waiting.
  if (factor.is_cpu() && factor.item<double>() == 1) {
    return;
  }
  for (const at::Tensor& gradient : gradients) {
    gradient.mul_(factor);
  }
}

}  // namespace refleet::detail
