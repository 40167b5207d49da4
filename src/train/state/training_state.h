// Saves and loads every rank's state as one, for C++ and Python alike.
#pragma once

#include <refleet/group.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "train/state/state_fields.h"

namespace refleet::detail {

/// What a front end holds of one rank's state. torch's generators are added to it.
struct RankState {
  /// By name.
  StateDict model = make_state_dict();
  /// These three say which optimizers `optimizer` suits. The class is empty if there is none.
  std::string optimizer_class;
  std::vector<std::string> switches;
  std::vector<std::vector<at::Tensor>> parameter_groups;
  c10::IValue optimizer;
  c10::IValue foreign_generators;
  c10::IValue extra;
};

/// The ranks, and a device that they can communicate on.
struct Ranks {
  Group group;
  c10::Device device = c10::kCPU;
};

/// Every rank must call these two. If one fails, all throw, and nothing has changed.
void save_state(const std::filesystem::path& folder, const Ranks& ranks,
                const std::function<RankState()>& collect);
/// `present` gives the model and the optimizer's kind, which the state must fit. With no optimizer,
/// any ranks get the model of rank 0, and keep their generators.
void load_state(const std::filesystem::path& folder, const Ranks& ranks,
                const std::function<RankState()>& present,
                const std::function<void(const RankState&)>& apply);

}  // namespace refleet::detail
