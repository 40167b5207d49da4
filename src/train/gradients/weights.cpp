#include "train/gradients/weights.h"

#include <ATen/ops/where.h>

#include <algorithm>
#include <iterator>
#include <stdexcept>
#include <unordered_set>

#include "base/format.h"

namespace refleet::detail {

int Weights::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  return found == indices_.end() ? kAbsent : found->second;
}

bool Weights::has_masters() const {
  return std::ranges::any_of(all_, [](const Weight& weight) { return weight.master.defined(); });
}

std::vector<NamedTensor> Weights::new_parameters(const std::vector<ParameterGroup>& groups,
                                                 const OptimizerAdapter& adapter) const {
  for (const Weight& weight : all_) {
    if (weight.parameter.scalar_type() != weight.dtype ||
        weight.parameter.device() != weight.device ||
        weight.parameter.sizes() != c10::IntArrayRef(weight.sizes)) {
      throw std::invalid_argument(
          format("the parameter '{}' was moved, cast or resized after distributed_optimizer "
                 "was called; do that first",
                 weight.name));
    }
  }
  std::unordered_set<const c10::TensorImpl*> waiting;
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      if (parameter.requires_grad() && index_of(parameter) == kAbsent) {
        waiting.insert(parameter.unsafeGetTensorImpl());
      }
    }
  }
  std::vector<NamedTensor> found;
  if (waiting.empty()) {
    return found;
  }
  for (const std::vector<NamedTensor>& list : {adapter.parameters(), name_by_place(groups)}) {
    for (const NamedTensor& named : list) {
      if (waiting.erase(named.tensor.unsafeGetTensorImpl()) > 0) {
        found.push_back(named);
      }
    }
  }
  return found;
}

void Weights::add(const std::vector<NamedTensor>& new_parameters,
                  std::optional<c10::ScalarType> half) {
  std::unordered_set<std::string> taken;
  std::ranges::transform(all_, std::inserter(taken, taken.end()), &Weight::name);
  for (const NamedTensor& named : new_parameters) {
    // Names are keys in the saved state, and two modules' named_parameters() may share them.
    const bool is_free = taken.insert(named.name).second;
    const at::Tensor& parameter = named.tensor;
    const at::Tensor before = parameter.variable_data();
    if (half) {
      cast_to_half(named, *half);
    }
    const bool has_master = half && c10::isReducedFloatingType(parameter.scalar_type());
    indices_.emplace(parameter.unsafeGetTensorImpl(), all_.size());
    all_.push_back({.parameter = parameter,
                    .name = is_free ? named.name : format("{}#{}", named.name, all_.size()),
                    .master = has_master ? before.to(at::kFloat) : at::Tensor(),
                    .dtype = parameter.scalar_type(),
                    .sizes = c10::DimVector(parameter.sizes()),
                    .device = parameter.device()});
  }
}

std::vector<NamedTensor> name_by_place(const std::vector<ParameterGroup>& groups) {
  std::vector<NamedTensor> named;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    for (int place = 0; const at::Tensor& parameter : groups[number].parameters) {
      named.push_back(
          {.name = format("param_groups[{}][{}]", number, place++), .tensor = parameter});
    }
  }
  return named;
}

void cast_to_half(const NamedTensor& parameter, c10::ScalarType half) {
  if (parameter.tensor.scalar_type() == at::kFloat && !parameter.in_norm) {
    parameter.tensor.set_data(parameter.tensor.variable_data().to(half));
  }
}

MastersInPlace::MastersInPlace(const Weights& weights) {
  for (const Weight& weight : weights.all()) {
    if (weight.master.defined()) {
      // Whatever the user has loaded or clamped since the last update wins.
      const at::Tensor half = weight.parameter.variable_data();
      weight.master.copy_(at::where(weight.master.to(weight.dtype).eq(half), weight.master, half));
      swapped_.push_back({.weight = &weight, .half = half});
    }
  }
  for (const Swapped& swapped : swapped_) {
    swapped.weight->parameter.set_data(swapped.weight->master);
  }
}

MastersInPlace::~MastersInPlace() {
  for (const auto& [weight, half] : swapped_) {
    // From the parameter, since an optimizer may have rebound its data.
    const at::Tensor updated = weight->parameter.variable_data();
    if (!updated.is_alias_of(weight->master)) {
      weight->master.copy_(updated);
    }
    half.copy_(updated);
    weight->parameter.set_data(half);
  }
}

}  // namespace refleet::detail
