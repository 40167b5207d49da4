// LARS and LAMB: updates whose size follows each weight's norm.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace refleet::detail {

struct LarsSettings {
  double lr = 0;
  double momentum = 0;
  double lars_coeff = 0;
  double weight_decay = 0;
  double epsilon = 0;
};

struct LambSettings {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
};

/// Both throw std::invalid_argument, naming the setting that is out of range.
void require_valid(const LarsSettings& settings);
void require_valid(const LambSettings& settings);

/// Throws std::invalid_argument for a sparse or complex one. Call it for every weight before any is
/// updated.
void require_updatable(const at::Tensor& weight, const at::Tensor& gradient);

/// Zeros in the weight's layout, and in at least float32: a velocity or a moment.
at::Tensor make_update_state(const at::Tensor& weight);
/// Throws std::invalid_argument unless `state` has the shape, type and device of such zeros.
void require_state_of(const at::Tensor& weight, const at::Tensor& state);
/// A copy of `saved` that has all three. Throws std::invalid_argument for another shape.
at::Tensor restore_update_state(const at::Tensor& weight, const at::Tensor& saved);

/// These write the weight and the state in place, outside autograd, and only read the gradient.
void lars_update(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& velocity,
                 const LarsSettings& settings);
/// `step` counts from 1.
void lamb_update(const at::Tensor& weight, const at::Tensor& gradient, const at::Tensor& mean,
                 const at::Tensor& mean_square, std::int64_t step, const LambSettings& settings);

}  // namespace refleet::detail
