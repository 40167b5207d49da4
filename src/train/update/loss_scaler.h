// Loss scaling: multiplies the loss so that float16 gradients do not underflow, and recovers from
// the overflows that this can cause.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>
#include <refleet/strategy.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "train/state/state_fields.h"

namespace refleet::detail {

class LossScaler {
 public:
  LossScaler(const AmpConfigs& configs, c10::Device device,
             const std::vector<NamedTensor>& buffers);

  [[nodiscard]] double scale() const { return scale_; }
  /// The scale as a tensor, so that a compiled program reads the current value at each step.
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  [[nodiscard]] bool can_decrease() const {
    return configs_.use_dynamic_loss_scaling && scale_ > 1;
  }

  [[nodiscard]] at::Tensor scaled(const at::Tensor& loss) const;
  /// Call once for each update, taken or skipped, with the model's buffers.
  void update(bool finite, const std::vector<NamedTensor>& buffers);
  void list_state(StateFields& fields);

 private:
  void back_up_or_repair(bool finite, const std::vector<NamedTensor>& buffers);

  AmpConfigs configs_;
  float scale_;
  at::Tensor tensor_;
  std::int64_t good_in_a_row_ = 0;
  std::int64_t bad_in_a_row_ = 0;
  /// By name: the normalisation layers' statistics at the last update with finite gradients.
  std::map<std::string, at::Tensor> statistics_;
};

}  // namespace refleet::detail
