// Flat buffers that hold the sums of gradients, a few weights to each.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "interop/tensor/storages.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

struct BucketSizes {
  std::int64_t bytes = 0;
  /// For the model's first weights, whose gradients come last.
  std::int64_t last_bytes = 0;
};

struct Bucket {
  c10::ScalarType dtype = at::kFloat;
  std::int64_t numel = 0;
  /// Indices of weights.
  std::vector<int> members;
  at::Tensor flat;
};

/// The layout and the order follow from the list of weights alone: from three ranks on they decide
/// how sums round, and ranks that run different programs must agree on them.
class Buckets {
 public:
  Buckets() = default;
  /// `in_float32` also keeps the sums of half-precision weights that have no master in float32.
  Buckets(const Weights& weights, const BucketSizes& sizes, bool in_float32);

  /// In the order of their reduction: the model's last weights first.
  [[nodiscard]] const std::vector<Bucket>& all() const { return all_; }
  [[nodiscard]] int bucket_of(int weight) const { return places_[weight].bucket; }
  /// The weight's part of its bucket, in the weight's layout.
  [[nodiscard]] at::Tensor sum_of(int weight) const;

  /// Gives new memory to each bucket that has none, or whose gradients someone still holds.
  void claim(c10::Device device);

 private:
  struct Place {
    int bucket = 0;
    TensorMeta meta;
  };

  std::vector<Bucket> all_;
  std::vector<Place> places_;
};

}  // namespace refleet::detail
