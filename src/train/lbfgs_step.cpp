// The step of L-BFGS, which runs the user's closure many times in its line search. Every rank must
// see the same loss, as well as the same gradients, so that all take the same path.
#include <c10/util/ScopeExit.h>

#include <stdexcept>

#include "base/format.h"
#include "train/optimizer_core.h"

namespace refleet::detail {

at::Tensor OptimizerCore::step_lbfgs(const OptimizerAdapter::Closure& closure) {
  const auto mark_stale = c10::make_scope_exit([this] { mark_gradients_stale(); });
  if (!closure) {
    throw std::invalid_argument(
        format("{} evaluates the loss itself; call step() with a closure that computes it and "
               "its gradients",
               adapter_->optimizer_name()));
  }
  const bool averages = composition_.strategy.gradient_scale_configs.scale_strategy == "avg";
  at::Tensor first;
  updater_->update_by([&] {
    const at::Tensor own = closure();
    count_plain_backward();
    awaits_step_ = is_cycle_complete_ = false;
    const double weighted = batch_.weight > 0 ? batch_.weight * own.item<double>() : 0;
    const Reducer::Numbers sums =
        reducer_.handshake(Reducer::Purpose::kUpdate, {weighted, batch_.weight});
    const at::Tensor loss =
        own.detach().clone().fill_(sums[0] / sums[1] * (averages ? 1 : reducer_.size()));
    first = first.defined() ? first : loss;
    return loss;
  });
  return first;
}

}  // namespace refleet::detail
