#include "train/update/layerwise.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/TensorOperators.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

#include "backend/cpu/layerwise_kernels.h"
#include "base/format.h"

namespace refleet::detail {
namespace {

void require_size(const char* name, double value) {
  if (!std::isfinite(static_cast<float>(value)) || value < 0) {
    throw std::invalid_argument(format("{} must be finite and at least 0, but is {}", name, value));
  }
}

void require_fraction(const char* name, double value) {
  if (std::isnan(value) || value < 0 || value >= 1) {
    throw std::invalid_argument(
        format("{} must be at least 0 and below 1, but is {}", name, value));
  }
}

std::string describe(const at::Tensor& tensor) {
  return tensor.defined() ? c10::str(tensor.scalar_type(), tensor.sizes(), " on ", tensor.device())
                          : "undefined";
}

bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

bool lies_like(const at::Tensor& weight, const at::Tensor& other) {
  return other.defined() && is_strided(other) && other.sizes() == weight.sizes() &&
         other.device() == weight.device();
}

at::ScalarType arithmetic_type(const at::Tensor& weight) {
  return weight.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// Whether a fused pass can walk the tensor's memory in step with the weight's.
bool fuses_with(const at::Tensor& weight, const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.scalar_type() != at::kFloat || at::isTensorSubclassLike(tensor) ||
      tensor.is_neg() || tensor._is_zerotensor() || !tensor.is_non_overlapping_and_dense()) {
    return false;
  }
  for (std::int64_t dim = 0; dim < weight.dim(); ++dim) {
    if (weight.size(dim) > 1 && tensor.stride(dim) != weight.stride(dim)) {
      return false;
    }
  }
  return true;
}

template <typename... Tensors>
bool can_fuse(const at::Tensor& weight, const Tensors&... others) {
  return fuses_with(weight, weight) && (fuses_with(weight, others) && ...);
}

/// The memory of a tensor that is about to change. Autograd learns of the change.
float* written(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
  return tensor.mutable_data_ptr<float>();
}

/// On the CPU, ATen adds the squares one after another, and a float32 sum drifts.
at::Tensor norm_of(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, std::nullopt, /*keepdim=*/false,
                                tensor.is_cpu() ? at::kDouble : tensor.scalar_type());
}

/// One formula for numbers and for tensors.
template <typename Number>
Number lars_rate(const Number& weight_norm, const Number& gradient_norm,
                 const LarsSettings& settings) {
  return weight_norm * (settings.lr * settings.lars_coeff) /
         (gradient_norm + (weight_norm * settings.weight_decay) + settings.epsilon);
}

void fused_lars(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
                const LarsSettings& settings) {
  const LarsPasses passes{.size = weight.numel(),
                          .weight = written(weight),
                          .gradient = gradient.const_data_ptr<float>(),
                          .velocity = written(velocity),
                          .momentum = static_cast<float>(settings.momentum),
                          .weight_decay = static_cast<float>(settings.weight_decay)};
  const Norms norms = settings.weight_decay > 0 ? passes.measure() : Norms{};
  const bool adapts = norms.weight > 0 && norms.direction > 0;
  passes.move(adapts ? lars_rate(norms.weight, norms.direction, settings) : settings.lr);
}

void lars_by_ops(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
                 const LarsSettings& settings) {
  const at::Tensor wide_weight = weight.to(velocity.scalar_type());
  const at::Tensor wide_gradient = gradient.to(velocity.scalar_type());
  velocity.mul_(settings.momentum);
  if (settings.weight_decay > 0) {
    const at::Tensor weight_norm = norm_of(wide_weight);
    const at::Tensor gradient_norm = norm_of(wide_gradient);
    const at::Tensor rate = at::where(weight_norm.gt(0).logical_and(gradient_norm.gt(0)),
                                      lars_rate(weight_norm, gradient_norm, settings), settings.lr);
    velocity.addcmul_(wide_gradient.add(wide_weight, settings.weight_decay), rate);
  } else {
    velocity.add_(wide_gradient, settings.lr);
  }
  weight.copy_(wide_weight.sub_(velocity));
}

double bias_correction(double beta, std::int64_t step) {
  return 1 / (1 - std::pow(beta, static_cast<double>(step)));
}

/// Above 0, so that an element which has seen only zero gradients does not divide 0 by 0.
double positive_eps(const LambSettings& settings) {
  return std::max<double>(settings.eps, std::numeric_limits<float>::min());
}

void fused_lamb(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& mean,
                const at::Tensor& mean_square, std::int64_t step, const LambSettings& settings) {
  const LambPasses passes{.size = weight.numel(),
                          .weight = written(weight),
                          .gradient = gradient.const_data_ptr<float>(),
                          .mean = written(mean),
                          .mean_square = written(mean_square),
                          .beta1 = static_cast<float>(settings.beta1),
                          .beta2 = static_cast<float>(settings.beta2),
                          .gain1 = static_cast<float>(1 - settings.beta1),
                          .gain2 = static_cast<float>(1 - settings.beta2),
                          .correction1 = static_cast<float>(bias_correction(settings.beta1, step)),
                          .correction2 = static_cast<float>(bias_correction(settings.beta2, step)),
                          .eps = static_cast<float>(positive_eps(settings)),
                          .weight_decay = static_cast<float>(settings.weight_decay)};
  const Norms norms = passes.measure();
  const bool adapts = norms.weight > 0 && norms.direction > 0;
  passes.move(settings.lr * (adapts ? norms.weight / norms.direction : 1));
}

void lamb_by_ops(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& mean,
                 const at::Tensor& mean_square, std::int64_t step, const LambSettings& settings) {
  const at::Tensor wide_weight = weight.to(mean.scalar_type());
  const at::Tensor wide_gradient = gradient.to(mean.scalar_type());
  mean.mul_(settings.beta1).add_(wide_gradient, 1 - settings.beta1);
  mean_square.mul_(settings.beta2).addcmul_(wide_gradient, wide_gradient, 1 - settings.beta2);
  const at::Tensor spread =
      mean_square.mul(bias_correction(settings.beta2, step)).sqrt_().add_(positive_eps(settings));
  const at::Tensor direction = mean.mul(bias_correction(settings.beta1, step))
                                   .div_(spread)
                                   .add_(wide_weight, settings.weight_decay);
  const at::Tensor weight_norm = norm_of(wide_weight);
  const at::Tensor direction_norm = norm_of(direction);
  const at::Tensor trust = at::where(weight_norm.gt(0).logical_and(direction_norm.gt(0)),
                                     weight_norm.div(direction_norm), 1);
  weight.copy_(wide_weight.addcmul_(direction, trust, -settings.lr));
}

}  // namespace

void require_valid(const LarsSettings& settings) {
  require_size("LARS's lr", settings.lr);
  require_fraction("LARS's momentum", settings.momentum);
  require_size("LARS's lars_coeff", settings.lars_coeff);
  require_size("LARS's weight_decay", settings.weight_decay);
  require_size("LARS's epsilon", settings.epsilon);
}

void require_valid(const LambSettings& settings) {
  require_size("LAMB's lr", settings.lr);
  require_fraction("LAMB's beta1", settings.beta1);
  require_fraction("LAMB's beta2", settings.beta2);
  require_size("LAMB's eps", settings.eps);
  require_size("LAMB's weight_decay", settings.weight_decay);
}

void require_updatable(const at::Tensor& weight, const at::Tensor& gradient) {
  if (!is_strided(weight) || !is_strided(gradient)) {
    throw std::invalid_argument(
        "LARS and LAMB take no sparse or nested weight or gradient: make it dense (an embedding "
        "needs sparse=False), or give it to another optimizer");
  }
  if (!weight.is_floating_point() || !gradient.is_floating_point()) {
    throw std::invalid_argument(format(
        "LARS and LAMB take only real floating-point weights, not complex or integer ones: give "
        "the {} weight to another optimizer",
        describe(weight)));
  }
  if (!lies_like(weight, gradient)) {
    throw std::invalid_argument(
        format("the weight is {}, but its gradient is {}: clear the gradient after changing "
               "a weight's shape or device",
               describe(weight), describe(gradient)));
  }
  if (at::has_internal_overlap(weight) == at::MemOverlap::Yes ||
      (weight.is_inference() && !c10::InferenceMode::is_enabled())) {
    throw std::invalid_argument(
        format("the {} weight is expanded or was made in inference mode, so it cannot be "
               "written in place: train a clone of it",
               describe(weight)));
  }
}

at::Tensor make_update_state(const at::Tensor& weight) {
  return at::zeros_like(weight, weight.options().dtype(arithmetic_type(weight)));
}

void require_state_of(const at::Tensor& weight, const at::Tensor& state) {
  if (!lies_like(weight, state) || state.scalar_type() != arithmetic_type(weight)) {
    throw std::invalid_argument(
        format("the weight is {}, but its optimizer state is {}: use the state with the model "
               "that it was made for, or make a new optimizer",
               describe(weight), describe(state)));
  }
}

at::Tensor restore_update_state(const at::Tensor& weight, const at::Tensor& saved) {
  const at::Tensor converted = saved.detach().to(weight.device(), arithmetic_type(weight));
  require_state_of(weight, converted);
  return make_update_state(weight).copy_(converted);
}

void lars_update(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
                 const LarsSettings& settings) {
  require_updatable(weight, gradient);
  require_state_of(weight, velocity);
  const c10::NoGradGuard no_grad;
  if (can_fuse(weight, gradient, velocity)) {
    fused_lars(weight, gradient, velocity, settings);
  } else {
    lars_by_ops(weight, gradient, velocity, settings);
  }
}

void lamb_update(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& mean,
                 const at::Tensor& mean_square, std::int64_t step, const LambSettings& settings) {
  require_updatable(weight, gradient);
  require_state_of(weight, mean);
  require_state_of(weight, mean_square);
  TORCH_CHECK_VALUE(step >= 1, "LAMB counts steps from 1, but got ", step);
  const c10::NoGradGuard no_grad;
  if (can_fuse(weight, gradient, mean, mean_square)) {
    fused_lamb(weight, gradient, mean, mean_square, step, settings);
  } else {
    lamb_by_ops(weight, gradient, mean, mean_square, step, settings);
  }
}

}  // namespace refleet::detail
