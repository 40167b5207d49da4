#include "train/gradients/stale_gradients.h"

#include <algorithm>

namespace refleet::detail {

StaleGradients::StaleGradients(const Weights& weights) {
  for (const Weight& weight : weights.all()) {
    if (const at::Tensor& gradient = weight.parameter.grad(); gradient.defined()) {
      stale_.push_back({.tensor = decltype(Spent::tensor)(gradient.getIntrusivePtr()),
                        .version = gradient._version()});
    }
  }
}

bool StaleGradients::has_others(const Weights& weights) const {
  return std::ranges::any_of(weights.all(), [this](const Weight& weight) {
    const at::Tensor& gradient = weight.parameter.grad();
    const auto is_it = [&](const Spent& spent) {
      return spent.tensor._unsafe_get_target() == gradient.unsafeGetTensorImpl() &&
             spent.version == gradient._version();
    };
    return gradient.defined() && std::ranges::none_of(stale_, is_it) && gradient.any().item<bool>();
  });
}

}  // namespace refleet::detail
