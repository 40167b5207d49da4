// Saves and loads the training state of all ranks in one file, for both C++ and Python.
#pragma once

#include <refleet/group.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "train/gradients/weights.h"
#include "train/state/state_fields.h"

namespace refleet::detail {

/// A tensor that FSDP2 has cut between its rows.
struct CutTensor {
  /// Has the whole tensor's shape.
  at::Tensor sharded;
  /// This rank's rows, which stand for it in a RankState.
  at::Tensor local;
  std::int64_t first_row = 0;
};

/// The part of one rank's state that C++ or Python supplies. Saving adds torch's generators.
struct RankState {
  /// The parameters and buffers, by name.
  StateDict model = make_state_dict();
  /// These three must match for `optimizer` to load. The class is empty if there is no optimizer.
  std::string optimizer_class;
  std::vector<std::string> switches;
  std::vector<std::vector<at::Tensor>> parameter_groups;
  c10::IValue optimizer;
  /// The states of generators outside torch, such as Python's and NumPy's.
  c10::IValue host_generators;
  c10::IValue extra;
  /// These two are null unless the optimizer is a distributed one.
  const Weights* weights = nullptr;
  std::function<void(const StateDict&)> check_fields{};
  std::vector<CutTensor> cuts{};
  /// Rank r has the shard r % `shards` of the cut tensors.
  int shards = 1;
};

/// The ranks, and a device that they can communicate on.
struct Ranks {
  Group group;
  c10::Device device = c10::kCPU;
};

/// Every rank must call these two. If one fails, all throw, and nothing has changed.
void save_state(const std::filesystem::path& folder, const Ranks& ranks,
                const std::function<RankState()>& collect);
/// `present` describes the model and optimizer that the state must fit. Without an optimizer, any
/// number of ranks may load: each gets the model of rank 0, and keeps its own generators. With one,
/// the number may differ if either job is sharded. A rank that was not saved then gets the buffers
/// and `extra` of an earlier one, and no `host_generators`.
void load_state(const std::filesystem::path& folder, const Ranks& ranks,
                const std::function<RankState()>& present,
                const std::function<void(const RankState&)>& apply);

}  // namespace refleet::detail
