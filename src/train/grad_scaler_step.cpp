// The step under torch's GradScaler, which scales the loss and unscales `.grad` by itself. It sees
// only this rank's `.grad`, so the optimizer decides whether to skip the update, and tells it.
#include <c10/core/GradMode.h>

#include <cmath>
#include <stdexcept>

#include "train/optimizer_core.h"

namespace refleet::detail {

/// Gradients that backward() has merged or reduced were still scaled then, so every part must have
/// had one scale. flush() has no scale to give.
void OptimizerCore::require_one_scale(std::optional<double> scale) {
  if (!has_gradients()) {
    return;
  }
  const double hash = Reducer::comparable(std::hash<double>()(scale.value_or(0)));
  const Reducer::Numbers own{scale ? 0.0 : 1.0, hash, hash * hash};
  const bool is_shared = updater_->sync() != GradientSync::kLocal;
  const Reducer::Numbers sums =
      is_shared ? reducer_.handshake(Reducer::Purpose::kUnscale, own) : own;
  if (sums[0] == 0 && (!is_shared || reducer_.were_equal(sums[1], sums[2]))) {
    return;
  }
  zero_grad();
  is_cycle_complete_ = awaits_step_ = false;
  throw std::runtime_error(
      sums[0] > 0
          ? "flush() cannot unscale gradients that a GradScaler has scaled, so this update was "
            "dropped. Call scaler.scale(loss).backward() and scaler.step() for each micro-batch, "
            "or use the strategy's amp"
          : "the ranks' GradScalers have different scales, so this update was dropped. Make them "
            "alike, and load the same state into all of them");
}

bool OptimizerCore::step_unscaled(double scale, bool overflowed) {
  require_no_capture();
  takes_scaled_losses_ = awaits_step_;
  if (awaits_step_ && !is_cycle_complete_) {
    throw std::runtime_error(
        "a GradScaler cannot unscale gradients that the optimizer's backward() is still merging; "
        "call scaler.step() only after an update's last micro-batch");
  }
  if (awaits_step_ || (accumulator_ && accumulator_->is_sharded())) {
    require_one_scale(scale);
  }
  if (overflowed) {
    // Clipping may have hidden the overflow. As NaN it survives merging, reducing and saving.
    const c10::NoGradGuard no_grad;
    for (const at::Tensor& gradient : weights_.gradients()) {
      gradient.mul_(NAN);
    }
  }
  has_grad_scaler_ = true;
  const std::int64_t skipped = updater_->skipped_steps();
  step({});
  return updater_->skipped_steps() > skipped;
}

}  // namespace refleet::detail
