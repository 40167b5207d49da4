// Gives a rank its own part of a state that was saved with other shards, or with none. It reads one
// tensor at a time, so no rank ever holds the whole state.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "train/gradients/weights.h"
#include "train/state/state_fields.h"
#include "train/state/state_file.h"

namespace refleet::detail {

/// What this rank keeps of a weight, and of each tensor of state that is shaped like it.
struct OwnShare {
  static OwnShare of(const Weights& weights, int index);

  /// Of the whole weight.
  c10::DimVector sizes;
  /// Empty for all of them.
  std::optional<RowSpan> rows{};
  bool is_kept = true;
};

using SharesByName = std::map<std::string, OwnShare>;

SharesByName shares_of(const Weights& weights);

/// Cuts a strategy's fields down to this rank's shares. Those that are cut already stay.
StateDict own_fields(const StateDict& fields, const SharesByName& shares);

/// A saved file, as one rank needs it. A tree that lacks a part throws any std::exception.
class SavedShards {
 public:
  /// `rank` is the saved rank whose values count where ranks differ, as buffers may.
  SavedShards(StateReader& reader, int rank);

  [[nodiscard]] bool is_sharded() const { return shards_.size() > 1; }
  [[nodiscard]] bool is_mid_cycle() const;
  /// One of the rank's own values, as it was saved. None if there is no such key.
  [[nodiscard]] c10::IValue own(const std::string& key) const;
  [[nodiscard]] StateDict model(const SharesByName& shares) const;
  /// `by_position` follows the parameter groups, and `by_name` the strategy's weights.
  [[nodiscard]] c10::IValue optimizer(const std::vector<OwnShare>& by_position,
                                      const SharesByName& by_name) const;

 private:
  StateReader& reader_;
  /// Trees of tensors that have not been read.
  StateDict own_;
  std::vector<StateDict> shards_;
};

}  // namespace refleet::detail
