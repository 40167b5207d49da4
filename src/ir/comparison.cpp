#include "ir/comparison.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/format.h"
#include "ir/printer.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

bool same_literal(const c10::IValue& left, const c10::IValue& right) {
  if (left.isTensor() && right.isTensor()) {
    const at::Tensor& a = left.toTensor();
    const at::Tensor& b = right.toTensor();
    if (!a.defined() || !b.defined()) {
      return a.defined() == b.defined();
    }
    return TensorMeta::of(a) == TensorMeta::of(b) &&
           (!a.unsafeGetTensorImpl()->is_wrapped_number() || same_bytes(a.storage(), b.storage()));
  }
  if (left.isList() && right.isList()) {
    return std::ranges::equal(left.toListRef(), right.toListRef(), same_literal);
  }
  if (left.isDouble() && right.isDouble()) {
    return std::bit_cast<std::uint64_t>(left.toDouble()) ==
           std::bit_cast<std::uint64_t>(right.toDouble());
  }
  return left.tagKind() == right.tagKind() && left == right;
}

const CapturedTensor* captured_behind(const Program& program, ValueId value) {
  const std::size_t first = program.inputs.size() - program.captured.size();
  for (std::size_t index = 0; index < program.captured.size(); ++index) {
    if (program.inputs[first + index].value == value) {
      return &program.captured[index];
    }
  }
  return nullptr;
}

/// Why the value, which both programs read in the same place, is not the same in both; or null.
const char* value_difference(const Program& earlier, const Program& later, ValueId id,
                             Sameness sameness) {
  if (id == kNone) {
    return nullptr;
  }
  const Value& left = earlier.values[id];
  const Value& right = later.values[id];
  if (left.origin != right.origin || left.bytes != right.bytes) {
    return "another tensor";
  }
  if (left.origin == Value::Origin::kConstant) {
    return same_bytes(left.constant, right.constant) ? nullptr : "a constant with other values";
  }
  if (left.origin == Value::Origin::kInput && sameness == Sameness::kOpsAndData) {
    const CapturedTensor* was = captured_behind(earlier, id);
    const CapturedTensor* now = captured_behind(later, id);
    if (was != nullptr && now != nullptr ? was->storage != now->storage : was != now) {
      return "another tensor";
    }
  }
  return nullptr;
}

Comparison different(std::string difference) {
  return {.verdict = Comparison::Verdict::kDifferent, .difference = std::move(difference)};
}

Comparison compare_ops(const Program& earlier, const Program& later, std::size_t index,
                       Sameness sameness) {
  const Op& was = earlier.ops[index];
  const Op& now = later.ops[index];
  if (same_call(was, now)) {
    for (const Operand& operand : now.operands) {
      if (const char* difference = value_difference(earlier, later, operand.ref.value, sameness)) {
        return different(format("{} now reads {}", now.label(), difference));
      }
    }
    if (was.guard != now.guard && (sameness == Sameness::kOpsAndData || !was.guard || !now.guard)) {
      return {.verdict = Comparison::Verdict::kOtherOutcome, .difference = now.label()};
    }
    if (was.results == now.results && was.writes == now.writes &&
        was.source.recompute_id == now.source.recompute_id) {
      return {};
    }
  }
  const std::string before = print_op(earlier, was);
  const std::string after = print_op(later, now);
  return different(before == after
                       ? format("{} now has another generator, mode or layout", now.label())
                       : format("{} was `{}` and is now `{}`", now.label(), before, after));
}

}  // namespace

bool same_bytes(const c10::Storage& left, const c10::Storage& right) {
  if (left.nbytes() != right.nbytes() || left.device() != right.device()) {
    return false;
  }
  if (left.device().is_cpu()) {
    return left.nbytes() == 0 || std::memcmp(left.data(), right.data(), left.nbytes()) == 0;
  }
  const KernelScope kernels;
  return as_bytes(left).equal(as_bytes(right));
}

bool has_recorded_results(const Op& op, const std::vector<c10::IValue>& results) {
  std::size_t tensors = 0;
  for_each_tensor(results,
                  [&](const at::Tensor&, int /*position*/, int /*element*/) { ++tensors; });
  return tensors == op.results.size() &&
         check_results(op, results, [](ValueId, const c10::Storage&) {}) == nullptr;
}

bool same_call(const Op& left, const Op& right) {
  if (left.grad_input() != right.grad_input() || left.operands != right.operands) {
    return false;
  }
  if (!left.is_call()) {
    return true;
  }
  const Call& one = left.call();
  const Call& other = right.call();
  return one.handle == other.handle && one.rng == other.rng &&
         one.mode.grad_enabled == other.mode.grad_enabled &&
         one.mode.autocast == other.mode.autocast &&
         std::ranges::equal(one.arguments, other.arguments, same_literal);
}

Comparison compare(const Program& earlier, const Program& later, Sameness sameness) {
  for (std::size_t index = 0; index < std::min(earlier.ops.size(), later.ops.size()); ++index) {
    if (Comparison found = compare_ops(earlier, later, index, sameness);
        found.verdict != Comparison::Verdict::kSame) {
      return found;
    }
  }
  if (earlier.ops.size() != later.ops.size()) {
    return different(format("it ran {} ops and now runs {}", earlier.ops.size(), later.ops.size()));
  }
  if (earlier.generators != later.generators) {
    return different("it draws from another generator");
  }
  const auto looks_alike = [](const CapturedTensor& was, const CapturedTensor& now) {
    return was.meta == now.meta && was.requires_grad == now.requires_grad;
  };
  if (std::ranges::mismatch(earlier.outputs, later.outputs).in2 != later.outputs.end() ||
      earlier.inputs != later.inputs ||
      !std::ranges::equal(earlier.captured, later.captured, looks_alike) ||
      std::ranges::any_of(later.outputs, [&](const TensorRef& output) {
        return value_difference(earlier, later, output.value, sameness) != nullptr;
      })) {
    return different("it returns or changes other tensors");
  }
  return {};
}

}  // namespace refleet::detail
