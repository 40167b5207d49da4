// Tells what an update has left in `.grad` from what a later backward put there.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "train/gradients/weights.h"

namespace refleet::detail {

class StaleGradients {
 public:
  StaleGradients() = default;
  explicit StaleGradients(const Weights& weights);

  /// Gradients that were only zeroed since do not count.
  [[nodiscard]] bool has_others(const Weights& weights) const;

 private:
  struct Spent {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::int64_t version;
  };

  std::vector<Spent> stale_;
};

}  // namespace refleet::detail
