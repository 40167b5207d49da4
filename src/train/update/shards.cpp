#include "train/update/shards.h"

#include <ATen/core/functional.h>
#include <c10/util/hash.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

namespace refleet::detail {
namespace {

std::string owner_field(const Weight& weight) {
  return "sharding.owner." + weight.name;
}

/// A hash and its complement, so that the union of two different ones equals neither.
unsigned flags_for(const Owners& owners) {
  const auto hash = static_cast<std::uint16_t>(c10::get_hash(owners.all()));
  return (unsigned{hash} << 16U) | static_cast<std::uint16_t>(~hash);
}

}  // namespace

std::optional<Weights> with_saved_owners(const Weights& weights, const StateDict& saved) {
  std::optional<Weights> changed;
  for (const int index : weights.indices()) {
    const Weight& weight = weights.all()[index];
    const auto found = saved.find(owner_field(weight));
    if (found == saved.end() || !found->value().isInt()) {
      return std::nullopt;
    }
    const std::int64_t owner = found->value().toInt();
    if (owner != weights.owners().owner_of(index) &&
        weights.owners().allows(weight.parameter, owner)) {
      (changed ? *changed : changed.emplace(weights)).reassign(index, static_cast<int>(owner));
    }
  }
  return changed;
}

void Shards::trim_state(OptimizerAdapter& adapter) const {
  const Owners& owners = weights_.owners();
  const auto states =
      adapter.state_of(c10::fmap(weights_.all(), [](const Weight& own) { return own.parameter; }));
  for (const int weight : weights_.indices()) {
    const at::Tensor& parameter = weights_.all()[weight].parameter;
    if (!owners.has_part(weight) && !states[weight].empty()) {
      adapter.drop_state(parameter);
    }
    for (const at::Tensor& tensor : states[weight]) {
      if (owners.is_cut(weight) && tensor.sizes() == parameter.sizes()) {
        tensor.set_data(owners.own_part(tensor, weight).clone());
      }
    }
  }
}

Reducer::Numbers Shards::agree(const Reducer::Numbers& numbers) {
  is_failure_known_ = true;
  const unsigned flags = flags_for(weights_.owners());
  const Reducer::Numbers sums = reducer_.handshake(Reducer::Purpose::kUpdate, numbers, flags);
  if (reducer_.flags_of_all() != flags) {
    throw std::runtime_error(
        "the ranks disagree on who updates which weight, since they have not all loaded their "
        "optimizer's state from one job. Load that and the model again on every rank");
  }
  if (sums[0] > 0 && numbers[0] == 0) {
    throw std::runtime_error(
        "the optimizer failed on another rank, so each rank has updated only its own shard of the "
        "weights. Resume from a saved state");
  }
  is_failure_known_ = false;
  return sums;
}

Norms Shards::whole_norms(const Norms& own) {
  const double counts = reducer_.group().rank() < weights_.owners().degree() ? 1 : 0;
  const Reducer::Numbers squares =
      agree({0, counts * own.weight * own.weight, counts * own.direction * own.direction});
  return {.weight = std::sqrt(squares[1]), .direction = std::sqrt(squares[2])};
}

void Shards::update_and_exchange(const std::function<void()>& update) {
  is_failure_known_ = false;
  try {
    update();
  } catch (...) {
    if (!is_failure_known_) {
      agree({1});
    }
    throw;
  }
  agree({0});
  exchange();
}

void Shards::exchange() const {
  std::vector<Reducer::Part> parts;
  for (int shard = 0; shard < weights_.owners().degree(); ++shard) {
    for (const int weight : weights_.indices()) {
      at::Tensor part = weights_.owners().part_of(weights_.all()[weight].parameter, weight, shard);
      if (part.numel() > 0) {
        parts.push_back({.tensor = std::move(part), .root = shard});
      }
    }
  }
  reducer_.broadcast_parts(parts);
  // A forward from before the update must notice it on every rank.
  for (const Weight& weight : weights_.all()) {
    if (weight.parameter.grad().defined()) {
      weight.parameter.unsafeGetTensorImpl()->bump_version();
    }
  }
}

void Shards::list_state(StateFields& fields) const {
  fields.constant("sharding.degree", weights_.owners().degree());
  for (const int weight : weights_.indices()) {
    fields.constant(owner_field(weights_.all()[weight]), weights_.owners().owner_of(weight));
  }
}

}  // namespace refleet::detail
