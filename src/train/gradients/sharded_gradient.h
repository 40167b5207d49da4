// What `.grad` holds under sharding's stage 2: a tensor with its weight's shape, of which this rank
// has only its own part. Scaling, clamping and zeroing work on that part, and a norm is taken over
// all ranks, so torch's clipping and GradScaler are right. Any other op throws.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <vector>

#include "train/gradients/reducer.h"

namespace refleet::detail {

/// The ranks that hold the parts. The first `degree` of them have one of each.
struct ShardRanks {
  Reducer& reducer;
  int degree = 1;
};

/// Throws std::runtime_error if another library has taken the dispatch key.
void enable_sharded_gradients();

at::Tensor make_sharded_gradient(c10::IntArrayRef sizes, at::Tensor own_part,
                                 std::weak_ptr<const ShardRanks> ranks);
bool is_sharded_gradient(const at::Tensor& tensor);
/// The list may also have plain tensors, such as the gradients of another optimizer's weights.
/// All ranks must call it, with the same purpose.
std::vector<at::Tensor> norms_over_shards(const std::vector<at::Tensor>& tensors, double order,
                                          std::optional<c10::ScalarType> dtype,
                                          Reducer::Purpose purpose);

/// The context of a sharded gradient's data pointer, so that `.data` and detach() share it.
struct GradientPart {
  at::Tensor own;
  std::weak_ptr<const ShardRanks> ranks;
  /// Whether any op has written it.
  bool is_changed = false;
};

GradientPart& gradient_part(const at::Tensor& gradient);

}  // namespace refleet::detail
