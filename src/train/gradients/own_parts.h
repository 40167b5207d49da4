// Shows the user's optimizer what it is to update: a float32 master in place of a half-precision
// weight, and under sharding only this rank's part of the weights.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "interop/autograd/nodes.h"
#include "train/gradients/weights.h"

namespace refleet::detail {

/// While this object lives, each parameter holds its master or its own rows, with the matching part
/// of its gradient. A weight of which this rank has no part has no gradient.
class OwnPartsInPlace {
 public:
  enum class Use : std::uint8_t {
    /// The destructor rounds the masters back to half precision.
    kUpdate,
    /// Nothing is copied either way. An optimizer gives its state the dtype and shape that it sees.
    kMakeState,
  };

  explicit OwnPartsInPlace(const Weights& weights, Use use = Use::kUpdate);
  /// Only for the weights with these indices.
  OwnPartsInPlace(const Weights& weights, const std::vector<int>& chosen, Use use = Use::kUpdate);
  OwnPartsInPlace(const OwnPartsInPlace&) = delete;
  OwnPartsInPlace& operator=(const OwnPartsInPlace&) = delete;
  ~OwnPartsInPlace();

  /// Throws if the optimizer has reshaped a parameter. The destructor puts such a one back.
  void require_same_shapes() const;

 private:
  struct Swap {
    const Weight* weight = nullptr;
    /// The parameter's own data and this rank's part of it. Undefined if they stay in place.
    at::Tensor whole;
    at::Tensor part;
    /// Undefined unless `.grad` is replaced, by `own_gradient`.
    at::Tensor gradient;
    at::Tensor own_gradient;
    /// torch drops this node, and so its hooks, when a parameter's dtype changes.
    NodePointer accumulator;
  };

  Use use_;
  std::vector<Swap> swaps_;
};

}  // namespace refleet::detail
