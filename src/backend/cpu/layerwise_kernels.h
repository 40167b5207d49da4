// The two passes of a LARS or LAMB update over float32 memory: one measures, one moves the weight.
// Their results are the same bits for any number of threads and any instruction set.
#pragma once

#include <cstdint>

namespace refleet::detail {

struct Norms {
  double weight = 0;
  double direction = 0;
};

struct LarsPasses {
  std::int64_t size = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  float* velocity = nullptr;
  float momentum = 0;
  float weight_decay = 0;

  /// The direction is the gradient.
  [[nodiscard]] Norms measure() const;
  void move(float rate) const;
};

/// An 8 MiB buffer of the calling thread, where LAMB's first pass leaves directions for its second.
/// That saves a root and a division each. Directions that do not fit are computed twice.
float* direction_cache();

struct LambPasses {
  std::int64_t size = 0;
  float* weight = nullptr;
  const float* gradient = nullptr;
  float* mean = nullptr;
  float* mean_square = nullptr;
  float beta1 = 0;
  float beta2 = 0;
  /// 1 - beta, which loses digits if it is taken in float32.
  float gain1 = 0;
  float gain2 = 0;
  /// 1 / (1 - beta^step).
  float correction1 = 0;
  float correction2 = 0;
  float eps = 0;
  float weight_decay = 0;
  float* cache = direction_cache();

  /// Also advances both moments.
  [[nodiscard]] Norms measure() const;
  void move(float rate) const;
};

}  // namespace refleet::detail
