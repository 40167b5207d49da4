#include "train/update/loss_scaler.h"

#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>

namespace refleet::detail {

LossScaler::LossScaler(const AmpConfigs& configs, c10::Device device,
                       const std::vector<NamedTensor>& buffers)
    : configs_(configs),
      scale_(static_cast<float>(configs.init_loss_scaling)),
      tensor_(at::full({}, scale_, at::dtype(at::kFloat).device(device))) {
  back_up_or_repair(/*finite=*/true, buffers);
}

at::Tensor LossScaler::scaled(const at::Tensor& loss) const {
  const c10::AutoGradMode recording(true);
  return loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(tensor_);
}

/// Without the repair, one overflow in forward would ruin a layer's running statistics for good.
void LossScaler::back_up_or_repair(bool finite, const std::vector<NamedTensor>& buffers) {
  for (const NamedTensor& buffer : buffers) {
    const auto& [name, tensor, module_class] = buffer;
    if (finite && buffer.in_norm() && tensor.is_floating_point()) {
      statistics_[name] = tensor.clone();
    } else if (!finite && statistics_.contains(name) &&
               statistics_[name].sizes() == tensor.sizes()) {
      tensor.copy_(at::where(tensor.isfinite(), tensor, statistics_[name]));
    }
  }
}

void LossScaler::update(bool finite, const std::vector<NamedTensor>& buffers) {
  back_up_or_repair(finite, buffers);
  if (!configs_.use_dynamic_loss_scaling) {
    return;
  }
  good_in_a_row_ = finite ? good_in_a_row_ + 1 : 0;
  bad_in_a_row_ = finite ? 0 : bad_in_a_row_ + 1;
  if (bad_in_a_row_ >= configs_.decr_every_n_nan_or_inf) {
    bad_in_a_row_ = 0;
    scale_ = std::max(1.0F, scale_ * static_cast<float>(configs_.decr_ratio));
    tensor_.fill_(scale_);
  } else if (good_in_a_row_ >= configs_.incr_every_n_steps) {
    good_in_a_row_ = 0;
    const float raised = scale_ * static_cast<float>(configs_.incr_ratio);
    scale_ = std::isfinite(raised) ? raised : scale_;
    tensor_.fill_(scale_);
  }
}

void LossScaler::list_state(StateFields& fields) {
  fields.contents("amp.loss_scale", tensor_);
  fields.after_loading([this] { scale_ = tensor_.item<float>(); });
  fields.count("amp.good_in_a_row", good_in_a_row_);
  fields.count("amp.bad_in_a_row", bad_in_a_row_);
  for (const auto& [name, tensor] : statistics_) {
    fields.contents("amp.finite." + name, tensor);
  }
}

}  // namespace refleet::detail
