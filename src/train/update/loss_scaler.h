// The factor that keeps float16 gradients from underflowing.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/strategy.h>

#include <cstdint>

#include "train/state/state_fields.h"

namespace refleet::detail {

class LossScaler {
 public:
  LossScaler(const AmpConfigs& configs, c10::Device device);

  [[nodiscard]] double scale() const { return scale_; }
  /// The same as a tensor, so that a program reads it anew at each step.
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool can_fall() const { return configs_.use_dynamic_loss_scaling && scale_ > 1; }

  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) const;
  /// Once for each update, taken or skipped.
  void note(bool finite);
  void list_state(StateFields& fields);

 private:
  AmpConfigs configs_;
  float scale_;
  at::Tensor tensor_;
  std::int64_t good_in_a_row_ = 0;
  std::int64_t bad_in_a_row_ = 0;
};

}  // namespace refleet::detail
