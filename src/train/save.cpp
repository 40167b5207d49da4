#include <refleet/distributed_optimizer.h>
#include <refleet/save.h>

#include <typeinfo>

#include "train/libtorch_adapter.h"
#include "train/optimizer_core.h"
#include "train/state/archive_tree.h"
#include "train/state/training_state.h"

namespace refleet {
namespace {

using detail::RankState;
using torch::optim::Optimizer;

detail::OptimizerCore* core_of(const Optimizer& optimizer) {
  const auto* distributed = dynamic_cast<const DistributedOptimizer*>(&optimizer);
  return distributed == nullptr ? nullptr : &detail::OptimizerHandle::core_of(*distributed);
}

c10::Device device_of(const Optimizer& optimizer) {
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    if (!group.params().empty()) {
      return group.params().front().device();
    }
  }
  return c10::kCPU;
}

detail::Ranks handshake_with_ranks(const Optimizer& optimizer, bool loads) {
  detail::OptimizerCore* core = core_of(optimizer);
  if (core != nullptr) {
    core->handshake_for_state(loads);
  }
  return {.group = core != nullptr ? core->group() : init(), .device = device_of(optimizer)};
}

RankState describe(const detail::Models& model, const Optimizer* optimizer) {
  RankState state;
  for (const bool buffers : {false, true}) {
    for (const detail::NamedTensor& named : detail::tensors_of(model, buffers)) {
      state.model.insert(named.name, named.tensor);
    }
  }
  if (optimizer != nullptr) {
    for (const torch::optim::OptimizerParamGroup& group : optimizer->param_groups()) {
      state.parameter_groups.push_back(group.params());
    }
    detail::OptimizerCore* core = core_of(*optimizer);
    const std::string name =
        core != nullptr ? core->optimizer_name() : c10::demangle(typeid(*optimizer).name());
    // Leave out namespaces, which each compiler spells in its own way.
    state.optimizer_class = "C++ " + name.substr(name.rfind(':') + 1);
    if (core != nullptr) {
      core->describe(state);
    }
    state.switches = core != nullptr ? core->composition().applied : std::vector<std::string>();
  }
  return state;
}

void load_model(const detail::Models& model, const RankState& saved) {
  for (const auto& entry : describe(model, nullptr).model) {
    entry.value().toTensor().copy_(saved.model.at(entry.key()).toTensor());
  }
}

}  // namespace

void save(const std::filesystem::path& folder, const detail::Models& model,
          const Optimizer& optimizer, const Extra& extra) {
  detail::save_state(folder, handshake_with_ranks(optimizer, /*loads=*/false), [&] {
    RankState state = describe(model, &optimizer);
    state.optimizer = detail::save_to_tree(optimizer);
    const detail::StateDict entries = detail::make_state_dict();
    for (const auto& [key, value] : extra) {
      entries.insert(key, value);
    }
    state.extra = entries;
    return state;
  });
}

Extra load(const std::filesystem::path& folder, const detail::Models& model, Optimizer& optimizer) {
  Extra extra;
  detail::load_state(
      folder, handshake_with_ranks(optimizer, /*loads=*/true),
      [&] { return describe(model, &optimizer); },
      [&](const RankState& saved) {
        for (const auto& entry : saved.extra.toGenericDict()) {
          extra[entry.key().toStringRef()] = detail::with_item_types(entry.value());
        }
        detail::load_from_tree(optimizer, saved.optimizer, device_of(optimizer));
        load_model(model, saved);
        optimizer.zero_grad();
      });
  return extra;
}

void load(const std::filesystem::path& folder, const detail::Models& model) {
  detail::load_state(
      folder, {}, [&] { return describe(model, nullptr); },
      [&](const RankState& saved) { load_model(model, saved); });
}

}  // namespace refleet
