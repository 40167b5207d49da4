// Tells what an update has left in `.grad` from what a later backward put there.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "optim/weights.h"

namespace refleet::detail {

class SpentGradients {
 public:
  SpentGradients() = default;
  explicit SpentGradients(const Weights& weights);

  /// Gradients that were only zeroed since do not count.
  [[nodiscard]] bool has_others(const Weights& weights) const;

 private:
  struct Spent {
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    std::int64_t version;
  };

  std::vector<Spent> spent_;
};

}  // namespace refleet::detail
