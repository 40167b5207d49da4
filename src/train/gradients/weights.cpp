#include "train/gradients/weights.h"

#include <ATen/core/functional.h>

#include <algorithm>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <unordered_set>
#include <utility>

#include "base/format.h"
#include "interop/tensor/storages.h"

namespace refleet::detail {

int Weights::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  return found == indices_.end() ? kAbsent : found->second;
}

std::vector<int> Weights::indices() const {
  std::vector<int> indices(all_.size());
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

at::Tensor Weights::own_values(int index) const {
  const Weight& weight = all_[index];
  return weight.master.defined() || owners_.degree() == 1
             ? weight.updated()
             : owners_.own_part(weight.parameter, index);
}

bool Weights::has_masters() const {
  return std::ranges::any_of(all_, [](const Weight& weight) { return weight.master.defined(); });
}

std::vector<at::Tensor> Weights::gradients() const {
  std::vector<at::Tensor> found;
  for (const Weight& weight : all_) {
    if (weight.parameter.grad().defined()) {
      found.push_back(weight.parameter.grad());
    }
  }
  return found;
}

std::vector<std::pair<const ParameterGroup*, int>> Weights::with_gradients(
    const std::vector<ParameterGroup>& groups) const {
  std::vector<std::pair<const ParameterGroup*, int>> found;
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      if (const int index = index_of(parameter); index != kAbsent && parameter.grad().defined()) {
        found.emplace_back(&group, index);
      }
    }
  }
  return found;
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
    if (owners_.degree() > 1 && weight.parameter.strides() != c10::IntArrayRef(weight.strides)) {
      throw std::invalid_argument(format(
          "the parameter '{}' was given another memory format after it was sharded; do that first",
          weight.name));
    }
  }
  std::unordered_set<const c10::TensorImpl*> unregistered;
  for (const ParameterGroup& group : groups) {
    for (const at::Tensor& parameter : group.parameters) {
      if (parameter.requires_grad() && index_of(parameter) == kAbsent) {
        unregistered.insert(parameter.unsafeGetTensorImpl());
      }
    }
  }
  std::vector<NamedTensor> found =
      unregistered.empty() ? std::vector<NamedTensor>() : shared_tensors(adapter, groups);
  std::erase_if(found, [&](const NamedTensor& named) {
    return !unregistered.contains(named.tensor.unsafeGetTensorImpl());
  });
  return found;
}

void Weights::require_same_gradient_dtypes() const {
  for (const Weight& weight : all_) {
    if (gradient_dtype(weight.parameter) != weight.grad_dtype) {
      throw std::invalid_argument(format(
          "the grad_dtype of '{}' was set after distributed_optimizer was called; do that first",
          weight.name));
    }
  }
}

void Weights::require_separate_memory(std::vector<NamedTensor> parameters) const {
  for (const Weight& weight : all_) {
    parameters.push_back({.name = weight.name, .tensor = weight.parameter});
  }
  std::erase_if(parameters, [](const NamedTensor& named) {
    return unusual_kind(named.tensor) != nullptr || named.tensor.numel() == 0;
  });
  const auto start = [](const NamedTensor& named) {
    return std::pair(named.tensor.storage().unsafeGetStorageImpl(),
                     named.tensor.storage_offset() * named.tensor.element_size());
  };
  std::ranges::stable_sort(parameters, {}, start);
  const auto first = std::ranges::adjacent_find(parameters, [&](const auto& one, const auto& next) {
    return start(one).first == start(next).first &&
           start(next).second < TensorMeta::of(one.tensor).extent_bytes();
  });
  if (first != parameters.end()) {
    throw std::invalid_argument(
        format("the parameters '{}' and '{}' overlap in memory, so their shards would overwrite "
               "each other. To tie weights, use one Parameter in both places",
               first->name, first[1].name));
  }
}

void Weights::add(const std::vector<NamedTensor>& new_parameters,
                  std::optional<c10::ScalarType> half) {
  owners_.add(c10::fmap(new_parameters, [](const NamedTensor& named) { return named.tensor; }));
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
    const auto index = static_cast<int>(all_.size());
    indices_.emplace(parameter.unsafeGetTensorImpl(), index);
    all_.push_back({.parameter = parameter,
                    .name = is_free ? named.name : format("{}#{}", named.name, all_.size()),
                    .master = has_master ? make_master(index, before) : at::Tensor(),
                    .dtype = parameter.scalar_type(),
                    .grad_dtype = gradient_dtype(parameter),
                    .sizes = c10::DimVector(parameter.sizes()),
                    .strides = c10::DimVector(parameter.strides()),
                    .device = parameter.device()});
  }
}

void Weights::reassign(int index, int owner) {
  Weight& weight = all_[index];
  owners_.reassign(index, weight.parameter, owner);
  if (weight.master.defined()) {
    weight.master = make_master(index, weight.parameter);
  }
}

at::Tensor Weights::make_master(int index, const at::Tensor& values) const {
  return owners_.own_part(values, index)
      .to(at::kFloat, /*non_blocking=*/false, /*copy=*/owners_.is_cut(index));
}

std::vector<NamedTensor> name_by_position(const std::vector<ParameterGroup>& groups) {
  std::vector<NamedTensor> named;
  for (std::size_t number = 0; number < groups.size(); ++number) {
    for (int position = 0; const at::Tensor& parameter : groups[number].parameters) {
      named.push_back(
          {.name = format("param_groups[{}][{}]", number, position++), .tensor = parameter});
    }
  }
  return named;
}

std::vector<NamedTensor> shared_tensors(const OptimizerAdapter& adapter,
                                        const std::vector<ParameterGroup>& groups) {
  std::vector<NamedTensor> tensors;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const std::vector<NamedTensor>& list :
       {adapter.parameters(), name_by_position(groups), adapter.buffers()}) {
    for (const NamedTensor& named : list) {
      if (seen.insert(named.tensor.unsafeGetTensorImpl()).second) {
        tensors.push_back(named);
      }
    }
  }
  return tensors;
}

void cast_to_half(const NamedTensor& parameter, c10::ScalarType half) {
  if (parameter.tensor.scalar_type() == at::kFloat && !parameter.in_norm()) {
    parameter.tensor.set_data(parameter.tensor.variable_data().to(half));
  }
}

}  // namespace refleet::detail
