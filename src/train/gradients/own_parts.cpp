#include "train/gradients/own_parts.h"

#include <ATen/ops/where.h>
#include <torch/csrc/autograd/variable.h>

#include <stdexcept>
#include <utility>

#include "base/format.h"
#include "train/gradients/sharded_gradient.h"

namespace refleet::detail {
namespace {

/// Undefined if the rank has no part of the weight.
at::Tensor own_gradient_of(const Weights& weights, int index) {
  const Weight& weight = weights.all()[index];
  const at::Tensor& gradient = weight.parameter.grad();
  if (!weights.owners().has_part(index)) {
    return {};
  }
  if (is_sharded_gradient(gradient)) {
    return gradient_part(gradient).own.to(weight.master.defined() ? at::kFloat : weight.grad_dtype);
  }
  return weights.owners().is_cut(index) ? weights.owners().own_part(gradient, index) : gradient;
}

}  // namespace

OwnPartsInPlace::OwnPartsInPlace(const Weights& weights, Use use)
    : OwnPartsInPlace(weights, weights.indices(), use) {}

OwnPartsInPlace::OwnPartsInPlace(const Weights& weights, const std::vector<int>& chosen, Use use)
    : use_(use) {
  const Owners& owners = weights.owners();
  for (const int index : chosen) {
    const Weight& weight = weights.all()[index];
    Swap swap{.weight = &weight};
    if (owners.degree() > 1 && weight.parameter.grad().defined()) {
      swap.gradient = weight.parameter.grad();
      swap.own_gradient = use == Use::kUpdate ? own_gradient_of(weights, index) : at::Tensor();
    }
    if (owners.is_cut(index) || (weight.master.defined() && owners.has_part(index))) {
      swap.whole = weight.parameter.variable_data();
      swap.part = owners.own_part(swap.whole, index);
      swap.accumulator = torch::autograd::impl::try_get_grad_accumulator(weight.parameter);
    }
    if (swap.part.defined() && weight.master.defined() && use == Use::kUpdate) {
      // Keep any values that the user has loaded or clamped since the last update.
      weight.master.copy_(
          at::where(weight.master.to(weight.dtype).eq(swap.part), weight.master, swap.part));
    }
    if (swap.whole.defined() || swap.gradient.defined()) {
      swaps_.push_back(std::move(swap));
    }
  }
  for (const Swap& swap : swaps_) {
    const Weight& weight = *swap.weight;
    if (swap.whole.defined()) {
      weight.parameter.set_data(weight.master.defined() ? weight.master : swap.part);
    }
    if (swap.gradient.defined()) {
      weight.parameter.mutable_grad() = swap.own_gradient;
    }
  }
}

OwnPartsInPlace::~OwnPartsInPlace() {
  for (const Swap& swap : swaps_) {
    const Weight& weight = *swap.weight;
    if (swap.gradient.defined()) {
      weight.parameter.mutable_grad() = swap.gradient;
    }
    if (!swap.whole.defined()) {
      continue;
    }
    // Read the parameter, not the master, since an optimizer may have rebound its data.
    const at::Tensor updated = weight.parameter.variable_data();
    if (use_ == Use::kUpdate && weight.master.defined() && updated.sizes() == swap.part.sizes()) {
      if (!updated.is_alias_of(weight.master)) {
        weight.master.copy_(updated);
      }
      swap.part.copy_(updated);
    }
    weight.parameter.set_data(swap.whole);
    if (swap.accumulator) {
      torch::autograd::impl::set_grad_accumulator(weight.parameter,
                                                  WeakNodePointer(swap.accumulator));
    }
  }
}

void OwnPartsInPlace::require_same_shapes() const {
  for (const Swap& swap : swaps_) {
    if (swap.part.defined() && swap.weight->parameter.sizes() != swap.part.sizes()) {
      throw std::runtime_error(format(
          "the optimizer gave the parameter '{}' another shape, which its float32 master cannot "
          "follow, so it keeps its old values. Reshape it outside the update, and make a new "
          "optimizer",
          swap.weight->name));
    }
  }
}

}  // namespace refleet::detail
