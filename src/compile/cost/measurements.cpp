#include "compile/cost/measurements.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "base/hasher.h"
#include "compile/cost/op_estimate.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

constexpr std::size_t kMostMeasurementsOfKind = 96;
/// Temporaries up to this size hold a number or two for each thread, whatever the op's size.
constexpr std::int64_t kNumberBytes = 256;
/// A kernel may change its method with its size, so a measurement speaks only for calls with up to
/// this many times more or less work.
constexpr double kMostGrowth = 2;
constexpr double kMostShrinkage = 4;
/// Further from the call, a measurement's temporaries would overstate its own too much.
constexpr double kMostShrinkageWithTemporaries = 1.5;

void add_layout(Hasher& hasher, const TensorMeta& meta) {
  hasher.add(static_cast<int>(meta.dtype), meta.sizes.size(), meta.conjugated, meta.negated);
  // Kernels copy an operand or not by whether it has gaps, and by the order of its dimensions.
  std::int64_t span = 1;
  for (std::size_t at = 0; at < meta.sizes.size(); ++at) {
    span += (meta.sizes[at] - 1) * meta.strides[at];
    hasher.add(std::min<std::int64_t>(meta.sizes[at], 2),
               std::min<std::int64_t>(meta.strides[at], 2),
               std::ranges::count_if(meta.strides,
                                     [&](std::int64_t other) { return other < meta.strides[at]; }));
  }
  hasher.add(span == meta.numel());
}

/// Floating-point numbers are left out, since no kernel's costs depend on them.
void add_literal(Hasher& hasher, const c10::IValue& literal, bool with_integers) {
  hasher.add(literal.isNone());
  if (literal.isBool()) {
    hasher.add(literal.toBool());
  } else if (literal.isString()) {
    hasher.add(literal.toStringView());
  } else if (literal.isInt() && with_integers) {
    hasher.add(literal.toInt());
  } else if (literal.isList()) {
    for (const c10::IValue& item : literal.toListRef()) {
      add_literal(hasher, item, with_integers);
    }
  }
}

/// Whether the argument's integers choose what the op does. Others may be sizes.
bool is_choice(const c10::Argument& argument) {
  const std::string& name = argument.name();
  return name.starts_with("dim") || name.ends_with("dtype") || name == "reduction" ||
         name == "memory_format";
}

std::uint64_t kind_of(const Op& op) {
  Hasher hasher;
  hasher.add(op.name());
  for (const Operand& operand : op.operands) {
    hasher.add(operand.argument, operand.ref.value == kNone, operand.device.is_cpu());
    add_layout(hasher, operand.ref.meta);
  }
  if (op.is_call()) {
    const Call& call = op.call();
    hasher.add(call.mode.grad_enabled, call.mode.autocast.has_value());
    for (std::size_t at = 0; at < call.arguments.size(); ++at) {
      add_literal(hasher, call.arguments[at], is_choice(call.handle.schema().arguments()[at]));
    }
  }
  if (const FusedKernel* kernel = fused_kernel_of(op)) {
    hasher.add(kernel->expr().summary());
  }
  return hasher.value();
}

/// A measurement of the op, with no costs yet.
Measurement describe_call(const Op& op, c10::Device device) {
  Measurement found{.work = estimated_seconds(op, device)};
  Hasher hasher;
  const auto add = [&](const TensorMeta& meta) {
    found.sizes.insert(found.sizes.end(), meta.sizes.begin(), meta.sizes.end());
    hasher.add(meta.sizes, meta.strides);
  };
  for (const Operand& operand : op.operands) {
    add(operand.ref.meta);
  }
  for (const TensorRef& result : op.results) {
    add(result.meta);
  }
  if (op.is_call()) {
    for (const c10::IValue& literal : op.call().arguments) {
      add_literal(hasher, literal, /*with_integers=*/true);
    }
  }
  found.call = hasher.value();
  return found;
}

double distance_between(const Measurement& left, const Measurement& right) {
  double distance = std::abs(std::log(left.work / right.work));
  for (std::size_t at = 0; at < std::min(left.sizes.size(), right.sizes.size()); ++at) {
    if (left.sizes[at] != right.sizes[at]) {
      distance += std::abs(std::log((static_cast<double>(left.sizes[at]) + 1) /
                                    (static_cast<double>(right.sizes[at]) + 1)));
    }
  }
  return distance;
}

bool has_temporaries(const Measurement& measured) {
  return measured.temporary_bytes > kNumberBytes;
}

bool is_at_least(const Measurement& measured, const Measurement& call) {
  return std::ranges::equal(measured.sizes, call.sizes, std::greater_equal());
}

std::optional<std::int64_t> bound_temporaries(const Op& op, const Measurement& call,
                                              std::span<const Measurement> known) {
  // Libraries choose these ops' methods shape by shape, and a custom op may do anything.
  const bool is_erratic =
      op.has(OpFact::kConvolution) || (op.is_call() && OpInfo(op.call().handle).is_custom);
  if (const auto same = std::ranges::find(known, call.call, &Measurement::call);
      same != known.end() && (!same->is_foreign || (!is_erratic && !has_temporaries(*same)))) {
    return same->temporary_bytes;
  }
  const bool kind_has_temporaries = std::ranges::any_of(known, has_temporaries);
  if (is_erratic || (kind_has_temporaries && is_matrix_product(op))) {
    return std::nullopt;
  }
  std::optional<std::int64_t> bound;
  for (const Measurement& measured : known) {
    const bool applies = kind_has_temporaries
                             ? !measured.is_foreign && is_at_least(measured, call) &&
                                   measured.work <= kMostShrinkageWithTemporaries * call.work
                             : call.work <= kMostGrowth * measured.work &&
                                   measured.work <= kMostShrinkage * call.work;
    if (applies) {
      bound = std::max(bound.value_or(0), measured.temporary_bytes);
    }
  }
  return bound;
}

}  // namespace

void Measurements::add(const Op& op, const OpCost& cost, c10::Device device) {
  Measurement fresh = describe_call(op, device);
  fresh.seconds = cost.seconds;
  fresh.temporary_bytes = cost.temporary_bytes;
  std::vector<Measurement>& known = by_kind[kind_of(op)];
  if (const auto same = std::ranges::find(known, fresh.call, &Measurement::call);
      same != known.end()) {
    // As in a plan, equal calls share the best of their times.
    same->seconds = std::min(same->seconds, fresh.seconds);
    same->temporary_bytes =
        std::max(same->is_foreign ? 0 : same->temporary_bytes, fresh.temporary_bytes);
    same->is_foreign = false;
    return;
  }
  // The first half stays, since a step's first plan is the one that is timed with care.
  if (known.size() >= kMostMeasurementsOfKind) {
    known.erase(known.begin() + (kMostMeasurementsOfKind / 2));
  }
  known.push_back(std::move(fresh));
}

RecalledCost Measurements::recall(const Op& op, c10::Device device) const {
  const auto kind = by_kind.find(kind_of(op));
  if (kind == by_kind.end() || kind->second.empty()) {
    return {};
  }
  const Measurement call = describe_call(op, device);
  const Measurement* nearest = &kind->second.front();
  double least = distance_between(*nearest, call);
  for (const Measurement& measured : kind->second) {
    if (const double distance = distance_between(measured, call); distance < least) {
      nearest = &measured;
      least = distance;
    }
  }
  return {.seconds = nearest->seconds * call.work / nearest->work,
          .temporary_bytes = bound_temporaries(op, call, kind->second)};
}

}  // namespace refleet::detail
