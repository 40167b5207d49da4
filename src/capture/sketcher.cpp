#include "capture/sketcher.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <set>
#include <string_view>

#include "capture/refusal.h"
#include "program/axes.h"
#include "program/editing.h"
#include "runtime/hollow.h"
#include "runtime/memory_meter.h"

namespace refleet::detail {
namespace {

/// With other sizes, and strides in the same order with no gaps.
Geometry resized(Geometry geometry, const AxisMap& map, const c10::DimVector& sizes) {
  std::vector<int> order(map.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, {}, [&](int at) { return geometry.strides[at]; });
  std::int64_t stride = 1;
  for (const int at : order) {
    geometry.sizes[at] = map[at] == kNone ? geometry.sizes[at] : sizes[map[at]];
    if (geometry.strides[at] != 0) {
      geometry.strides[at] = std::exchange(stride, stride * geometry.sizes[at]);
    }
  }
  geometry.offset = 0;
  return geometry;
}

/// ATen then orders a result's dimensions by their sizes, which a slab does not keep.
bool has_equal_strides(const Operand& operand) {
  const auto& [dtype, sizes, strides, offset, conjugated, negated] = operand.ref.geometry;
  std::set<std::int64_t> seen;
  for (std::size_t at = 0; at < sizes.size(); ++at) {
    if (sizes[at] > 1 && strides[at] != 0 && !seen.insert(strides[at]).second) {
      return true;
    }
  }
  return false;
}

/// Of the largest tensor. A result is taken to be of float32, and as long along other dimensions as
/// the first operand.
std::int64_t widest_bytes(const Op& op, const Axes& axes, const c10::DimVector& sizes) {
  std::int64_t widest = 0;
  for (std::size_t index = 0; index < op.operands.size(); ++index) {
    const Geometry& operand = op.operands[index].ref.geometry;
    widest = std::max(widest, resized(operand, axes.operands[index], sizes).extent_bytes());
  }
  std::int64_t result = sizeof(float);
  for (const int axis : axes.results[0]) {
    result *= axis == kNone ? 1 : sizes[axis];
  }
  return std::max(widest, result);
}

/// An axis of size 1 would say nothing of the layout.
c10::DimVector slab_sizes(const Op& op, const Axes& axes, std::int64_t most_bytes) {
  c10::DimVector sizes = axes.sizes;
  while (widest_bytes(op, axes, sizes) > most_bytes) {
    int longest = kNone;
    for (const AxisMap& map : axes.operands) {
      for (const int axis : map) {
        if (axis != kNone && sizes[axis] > (longest == kNone ? 2 : sizes[longest])) {
          longest = axis;
        }
      }
    }
    if (longest == kNone) {
      break;
    }
    sizes[longest] = (sizes[longest] + 1) / 2;
  }
  return sizes;
}

bool moves_between_devices(const Op& op, c10::Device device) {
  return std::ranges::any_of(op.arguments, [&](const c10::IValue& argument) {
    return argument.isDevice() && argument.toDevice().type() != device.type();
  });
}

/// Its kernel on a GPU asserts that floating-point operands lie in a range.
bool asserts_on_numbers(const Op& op) {
  constexpr std::array<std::string_view, 7> kStems{
      "aten::_assert",  "aten::bernoulli",   "aten::binary_cross_entropy",
      "aten::binomial", "aten::multinomial", "aten::normal",
      "aten::poisson"};
  return std::ranges::any_of(kStems, [&](auto stem) { return op.name.starts_with(stem); }) &&
         op.name.find("with_logits") == std::string::npos;
}

}  // namespace

Sketcher::Sketcher(const Program& program, std::int64_t wide_bytes, bool is_timed)
    : program_(program),
      wide_bytes_(wide_bytes),
      prober_(program, {}, kUnlimitedBytes, kUnlimitedBytes, is_timed) {}

bool Sketcher::sketch(Op& op, torch::jit::Stack& stack) {
  const auto& returns = op.handle->schema().returns();
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::TensorType;
  };
  const auto is_on_device = [&](const Operand& operand) {
    return operand.device == program_.device;
  };
  if (wide_bytes_ == kUnlimitedBytes || !std::ranges::all_of(returns, is_tensor) ||
      !std::ranges::all_of(op.operands, is_on_device) || op.mode.device != program_.device.type() ||
      moves_between_devices(op, program_.device)) {
    return false;
  }
  const std::optional<Axes> axes = axes_of(op);
  if (!axes || widest_bytes(op, *axes, axes->sizes) <= wide_bytes_ ||
      std::ranges::any_of(op.operands, has_equal_strides)) {
    return false;
  }
  const c10::DimVector sizes = slab_sizes(op, *axes, wide_bytes_);
  Op slab = op;
  for (std::size_t index = 0; index < op.operands.size(); ++index) {
    Geometry& geometry = slab.operands[index].ref.geometry;
    geometry = resized(geometry, axes->operands[index], sizes);
  }
  // Already, so that an error about the slab leads to a capture in full.
  has_sketched_ = true;
  const Probe probe = prober_.probe(slab);
  op.seconds = probe.seconds * static_cast<double>(c10::multiply_integers(axes->sizes)) /
               static_cast<double>(c10::multiply_integers(sizes));
  op.is_estimated = op.is_sketched = true;
  // One that writes its first argument returns that.
  const bool writes = op.handle->schema().is_mutable();
  torch::jit::drop(stack, op.arguments.size() - (writes ? 1 : 0));
  for (std::size_t index = 0; index < probe.results.size() && !writes; ++index) {
    if (probe.results[index].bytes == 0) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const Geometry whole =
        resized(probe.results[index].geometry, axes->results[index], axes->sizes);
    const c10::Storage storage = make_hollow(program_.device, whole.extent_bytes());
    if (whole.extent_bytes() <= wide_bytes_) {
      fill_hollow(*storage.unsafeGetStorageImpl());
    }
    stack.emplace_back(make_tensor(storage, whole));
  }
  return true;
}

bool Sketcher::is_nonsense(const Operand& operand) const {
  const ValueId value = operand.ref.value;
  return value != kNone && value < std::ssize(is_nonsense_) && is_nonsense_[value];
}

bool Sketcher::reads_nonsense(const Op& op) const {
  return std::ranges::any_of(op.operands, [&](const Operand& own) { return is_nonsense(own); });
}

void Sketcher::require_safe_operands(const Op& op) const {
  const auto may_be_index = [&](const Operand& operand) {
    return is_nonsense(operand) &&
           c10::isIntegralType(operand.ref.geometry.dtype, /*includeBool=*/false);
  };
  if (program_.device.is_cpu() || !reads_nonsense(op)) {
    return;
  }
  const bool takes_any_integers = axes_of(op) && !op.name.starts_with("aten::nll_loss");
  if (asserts_on_numbers(op) ||
      (!takes_any_integers && std::ranges::any_of(op.operands, may_be_index))) {
    throw Refusal("it checks or indexes with values that were not computed", "Capture it in full");
  }
}

void Sketcher::require_real_operands(const Op& op) const {
  const auto is_hollow = [&](const Operand& operand) {
    return has_sketched_ && operand.ref.value != kNone &&
           producer_of(program_, operand.ref.value) != nullptr &&
           is_wide(program_.values[operand.ref.value]);
  };
  if (reads_nonsense(op) || std::ranges::any_of(op.operands, is_hollow)) {
    throw Refusal("it looks at values that were not computed", "Capture it in full");
  }
}

void Sketcher::follow(const Op& op) {
  if (op.guard) {
    require_real_operands(op);
  }
  const bool makes_nonsense = op.is_sketched || reads_nonsense(op);
  is_nonsense_.resize(program_.values.size());
  for (const ValueId value : op.made) {
    is_nonsense_[value] = makes_nonsense;
  }
}

}  // namespace refleet::detail
