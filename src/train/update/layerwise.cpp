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

void require_non_negative(const char* name, double value) {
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

bool has_shape_of(const at::Tensor& weight, const at::Tensor& other) {
  return other.defined() && is_strided(other) && other.sizes() == weight.sizes() &&
         other.device() == weight.device();
}

at::ScalarType arithmetic_type(const at::Tensor& weight) {
  return weight.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

/// Whether the fused CPU kernels can index the tensor's memory as they do the weight's.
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

/// The data of a tensor that is about to be written. Bumps its version, so that autograd notices.
float* mutable_floats(const at::Tensor& tensor) {
  tensor.unsafeGetTensorImpl()->bump_version();
  return tensor.mutable_data_ptr<float>();
}

/// Uses float64 on the CPU, where ATen adds the squares in sequence and a float32 sum drifts.
at::Tensor norm_of(const at::Tensor& tensor) {
  return at::linalg_vector_norm(tensor, 2, std::nullopt, /*keepdim=*/false,
                                tensor.is_cpu() ? at::kDouble : tensor.scalar_type());
}

Norms whole_norms(const LayerwiseState& state, const Norms& own) {
  return state.whole_norms ? state.whole_norms(own) : own;
}

/// For the weight and its direction. They stay on the device unless other ranks must be asked.
std::pair<at::Tensor, at::Tensor> whole_norms(const LayerwiseState& state, const at::Tensor& weight,
                                              const at::Tensor& direction) {
  std::pair norms(norm_of(weight), norm_of(direction));
  if (state.whole_norms) {
    const Norms whole = state.whole_norms(
        {.weight = norms.first.item<double>(), .direction = norms.second.item<double>()});
    norms.first.fill_(whole.weight);
    norms.second.fill_(whole.direction);
  }
  return norms;
}

/// LARS's local learning rate, for doubles or tensors.
template <typename Number>
Number lars_rate(const Number& weight_norm, const Number& gradient_norm,
                 const LarsSettings& settings) {
  return weight_norm * (settings.lr * settings.lars_coeff) /
         (gradient_norm + (weight_norm * settings.weight_decay) + settings.epsilon);
}

void fused_lars(const at::Tensor& weight, const at::Tensor& gradient, const LayerwiseState& state,
                const LarsSettings& settings) {
  const LarsPasses passes{.size = weight.numel(),
                          .weight = mutable_floats(weight),
                          .gradient = gradient.const_data_ptr<float>(),
                          .velocity = mutable_floats(state.tensors[0]),
                          .momentum = static_cast<float>(settings.momentum),
                          .weight_decay = static_cast<float>(settings.weight_decay)};
  const Norms norms = settings.weight_decay > 0 ? whole_norms(state, passes.measure()) : Norms{};
  const bool adapts = norms.weight > 0 && norms.direction > 0;
  passes.move(adapts ? lars_rate(norms.weight, norms.direction, settings) : settings.lr);
}

void update_weight(const at::Tensor& weight, const LayerwiseState& state,
                   const LarsSettings& settings) {
  const at::Tensor& gradient = weight.grad();
  const at::Tensor& velocity = state.tensors[0];
  if (can_fuse(weight, gradient, velocity)) {
    fused_lars(weight, gradient, state, settings);
    return;
  }
  const at::Tensor cast_weight = weight.to(velocity.scalar_type());
  const at::Tensor cast_gradient = gradient.to(velocity.scalar_type());
  velocity.mul_(settings.momentum);
  if (settings.weight_decay > 0) {
    const auto [weight_norm, gradient_norm] = whole_norms(state, cast_weight, cast_gradient);
    const at::Tensor rate = at::where(weight_norm.gt(0).logical_and(gradient_norm.gt(0)),
                                      lars_rate(weight_norm, gradient_norm, settings), settings.lr);
    velocity.addcmul_(cast_gradient.add(cast_weight, settings.weight_decay), rate);
  } else {
    velocity.add_(cast_gradient, settings.lr);
  }
  weight.copy_(cast_weight.sub_(velocity));
}

double bias_correction(double beta, std::int64_t step) {
  return 1 / (1 - std::pow(beta, static_cast<double>(step)));
}

/// Above 0, so that an element which has seen only zero gradients does not divide 0 by 0.
double positive_eps(const LambSettings& settings) {
  return std::max<double>(settings.eps, std::numeric_limits<float>::min());
}

void fused_lamb(const at::Tensor& weight, const at::Tensor& gradient, const LayerwiseState& state,
                const LambSettings& settings) {
  const std::int64_t step = state.step;
  const LambPasses passes{.size = weight.numel(),
                          .weight = mutable_floats(weight),
                          .gradient = gradient.const_data_ptr<float>(),
                          .mean = mutable_floats(state.tensors[0]),
                          .mean_square = mutable_floats(state.tensors[1]),
                          .beta1 = static_cast<float>(settings.beta1),
                          .beta2 = static_cast<float>(settings.beta2),
                          .gain1 = static_cast<float>(1 - settings.beta1),
                          .gain2 = static_cast<float>(1 - settings.beta2),
                          .correction1 = static_cast<float>(bias_correction(settings.beta1, step)),
                          .correction2 = static_cast<float>(bias_correction(settings.beta2, step)),
                          .eps = static_cast<float>(positive_eps(settings)),
                          .weight_decay = static_cast<float>(settings.weight_decay)};
  const Norms norms = whole_norms(state, passes.measure());
  const bool adapts = norms.weight > 0 && norms.direction > 0;
  passes.move(settings.lr * (adapts ? norms.weight / norms.direction : 1));
}

void update_weight(const at::Tensor& weight, const LayerwiseState& state,
                   const LambSettings& settings) {
  const std::int64_t step = state.step;
  TORCH_CHECK_VALUE(step >= 1, "LAMB counts steps from 1, but got ", step);
  const at::Tensor& gradient = weight.grad();
  const at::Tensor& mean = state.tensors[0];
  const at::Tensor& mean_square = state.tensors[1];
  if (can_fuse(weight, gradient, mean, mean_square)) {
    fused_lamb(weight, gradient, state, settings);
    return;
  }
  const at::Tensor cast_weight = weight.to(mean.scalar_type());
  const at::Tensor cast_gradient = gradient.to(mean.scalar_type());
  mean.mul_(settings.beta1).add_(cast_gradient, 1 - settings.beta1);
  mean_square.mul_(settings.beta2).addcmul_(cast_gradient, cast_gradient, 1 - settings.beta2);
  const at::Tensor denominator =
      mean_square.mul(bias_correction(settings.beta2, step)).sqrt_().add_(positive_eps(settings));
  const at::Tensor direction = mean.mul(bias_correction(settings.beta1, step))
                                   .div_(denominator)
                                   .add_(cast_weight, settings.weight_decay);
  const auto [weight_norm, direction_norm] = whole_norms(state, cast_weight, direction);
  const at::Tensor trust = at::where(weight_norm.gt(0).logical_and(direction_norm.gt(0)),
                                     weight_norm.div(direction_norm), 1);
  weight.copy_(cast_weight.addcmul_(direction, trust, -settings.lr));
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
  if (!has_shape_of(weight, gradient)) {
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

void require_state_of(const at::Tensor& weight, const at::Tensor& state) {
  if (!has_shape_of(weight, state) || state.scalar_type() != arithmetic_type(weight)) {
    throw std::invalid_argument(
        format("the weight is {}, but its optimizer state is {}: use the state with the model "
               "that it was made for, or make a new optimizer",
               describe(weight), describe(state)));
  }
}

}  // namespace

void require_valid(const LayerwiseSettings& settings) {
  if (const auto* lars = std::get_if<LarsSettings>(&settings)) {
    require_non_negative("LARS's lr", lars->lr);
    require_fraction("LARS's momentum", lars->momentum);
    require_non_negative("LARS's lars_coeff", lars->lars_coeff);
    require_non_negative("LARS's weight_decay", lars->weight_decay);
    require_non_negative("LARS's epsilon", lars->epsilon);
  } else if (const auto* lamb = std::get_if<LambSettings>(&settings)) {
    require_non_negative("LAMB's lr", lamb->lr);
    require_fraction("LAMB's beta1", lamb->beta1);
    require_fraction("LAMB's beta2", lamb->beta2);
    require_non_negative("LAMB's eps", lamb->eps);
    require_non_negative("LAMB's weight_decay", lamb->weight_decay);
  }
}

at::Tensor make_update_state(const at::Tensor& weight) {
  return at::zeros_like(weight, weight.options().dtype(arithmetic_type(weight)));
}

at::Tensor restore_update_state(const at::Tensor& weight, const at::Tensor& saved) {
  const at::Tensor converted = saved.detach().to(weight.device(), arithmetic_type(weight));
  require_state_of(weight, converted);
  return make_update_state(weight).copy_(converted);
}

void layerwise_step(
    const std::vector<LayerwiseGroup>& groups,
    const std::function<LayerwiseState(const at::Tensor& weight)>& find,
    const std::function<void(const at::Tensor& weight, const LayerwiseState&)>& store) {
  const c10::NoGradGuard no_grad;
  std::vector<std::pair<at::Tensor, LayerwiseSettings>> updates;
  for (const auto& [weights, settings] : groups) {
    require_valid(settings);
    for (const at::Tensor& weight : weights) {
      if (weight.grad().defined()) {
        require_updatable(weight, weight.grad());
        for (const at::Tensor& tensor : find(weight).tensors) {
          require_state_of(weight, tensor);
        }
        updates.emplace_back(weight, settings);
      }
    }
  }
  for (const auto& [weight, settings] : updates) {
    LayerwiseState state = find(weight);
    while (std::ssize(state.tensors) < state_tensor_count(settings)) {
      state.tensors.push_back(make_update_state(weight));
    }
    ++state.step;
    store(weight, state);
    std::visit([&state, &weight = weight](const auto& own) { update_weight(weight, state, own); },
               settings);
  }
}

}  // namespace refleet::detail
