// The update under sharding's stages 1 and 2. Each rank updates only its shard of the weights, and
// so keeps the optimizer's state only for that. It then sends the new values to all.
#pragma once

#include <ATen/core/Tensor.h>
#include <refleet/detail/optimizer_adapter.h>

#include <functional>
#include <optional>
#include <vector>

#include "backend/cpu/layerwise_kernels.h"
#include "train/gradients/reducer.h"
#include "train/gradients/weights.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

/// False while loading a state that has been resharded, or that was never sharded.
inline bool is_for_one_shard(const StateFields& fields) {
  return !fields.loads() || fields.dict().contains("sharding.degree");
}

/// A shard's state fits only the owners that it was saved with. They depend on the order in which
/// the weights became trainable, and on the release. Returns the weights with those owners, or
/// nothing if none can or needs to change.
std::optional<Weights> with_saved_owners(const Weights& weights, const StateDict& saved);

class Shards {
 public:
  Shards(const Weights& weights, Reducer& reducer) : weights_(weights), reducer_(reducer) {}

  /// Cuts the optimizer's state down to this rank's part, if it is a plain optimizer's.
  void trim_state(OptimizerAdapter& adapter) const;
  /// Runs `update`, and then gives every rank the owners' values. All throw if any one's does.
  void update_and_exchange(const std::function<void()>& update);
  /// Within that update: the norms of a cut weight, given those of this rank's rows.
  Norms whole_norms(const Norms& own);
  void list_state(StateFields& fields) const;

 private:
  /// Throws if any rank has failed, or has other owners.
  Reducer::Numbers agree(const Reducer::Numbers& numbers);
  void exchange() const;

  const Weights& weights_;
  Reducer& reducer_;
  /// Whether every rank knows that the running update has failed.
  bool is_failure_known_ = false;
};

}  // namespace refleet::detail
