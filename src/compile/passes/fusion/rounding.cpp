// Finds out how ATen's kernel for an op rounds, by comparing it with each Rounding on samples.
#include <ATen/ops/eye.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/memory_meter.h"
#include "backend/reference.h"
#include "compile/passes/fusion/lowering.h"
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// An odd size also exercises the scalar loop that follows a vectorised one.
constexpr std::int64_t kSampleElements = 1031;
constexpr std::int64_t kSampleRows = 32;
/// CUDA has one kernel for short rows, and another for long ones.
constexpr std::int64_t kLongRows = 4;
constexpr std::int64_t kLongRowElements = 4099;
constexpr std::size_t kMaxCachedRoundings = 4096;

/// Every combination of choices, with the default first.
std::vector<Rounding> all_roundings() {
  constexpr unsigned kFlagCombinations = 16;
  std::vector<Rounding> all(std::size_t{3} * kFlagCombinations);
  for (unsigned index = 0; index < all.size(); ++index) {
    all[index] = {.contracts = (index & 1U) == 0,
                  .rounds_steps = (index & 2U) != 0,
                  .rounds_numbers = (index & 4U) != 0,
                  .division = static_cast<Rounding::Division>(index / kFlagCombinations),
                  .clears_sign_of_zero = (index & 8U) != 0};
  }
  return all;
}

/// The op on small sample operands, with ATen's result for them. Operand k is value k.
class RoundingTrial {
 public:
  /// `other_loop` selects ATen's second code path: that for long rows, or for a stride over 1.
  /// `in_float32` replaces the operands' floating-point dtypes.
  RoundingTrial(Op op, c10::Device device, bool other_loop, bool in_float32)
      : op_(std::move(op)), device_(device) {
    const bool has_rows = lower_op(op_, true).value().needs_rows();
    const std::int64_t stride = other_loop && !has_rows ? 2 : 1;
    const c10::DimVector sizes = !has_rows    ? c10::DimVector{kSampleElements}
                                 : other_loop ? c10::DimVector{kLongRows, kLongRowElements}
                                              : c10::DimVector{kSampleRows, kSampleRows};
    // The only op with rows that gets here is log_softmax's backward, with a one-hot gradient.
    if (has_rows) {
      op_.call().arguments[2] = 1;
      op_.call().arguments[3] = in_float32 ? c10::kFloat : op_.results[0].meta.dtype;
    }
    for (Operand& operand : op_.operands) {
      TensorMeta& meta = operand.ref.meta;
      const bool upcasts = in_float32 && c10::isFloatingType(meta.dtype);
      // A tensor with no dimensions counts for less when dtypes are promoted.
      const bool is_scalar =
          meta.sizes.empty() &&
          (!op_.results[0].meta.sizes.empty() ||
           op_.call().handle.schema().arguments()[operand.argument].name() == "value");
      meta =
          contiguous_meta(upcasts ? c10::kFloat : meta.dtype, is_scalar ? c10::DimVector() : sizes);
      std::ranges::for_each(meta.strides, [&](std::int64_t& own) { own *= stride; });
      operand.ref.value = static_cast<ValueId>(storages_.size());
      const at::Tensor tensor = sample_tensor(device, meta, operand.ref.value, !is_scalar);
      if (has_rows && storages_.empty()) {
        tensor.copy_(at::where(at::eye(sizes[0], sizes[1], tensor.options()).ne(0), tensor, 0));
      }
      storages_.push_back(tensor.storage());
    }
    torch::jit::Stack stack = bind_operands(op_, [&](const Operand& operand) {
      return make_tensor(clone_storage(storages_[operand.ref.value]), operand.ref.meta);
    });
    op_.call().handle.callBoxed(stack);
    expected_ = stack[0].toTensor().flatten();
    op_.results[0].meta = contiguous_meta(expected_.scalar_type(), sizes);
  }

  bool matches(const Rounding& rounding) {
    const std::optional<BoundExpr> bound = lower_op(op_, true, rounding);
    if (!bound) {
      return false;
    }
    const auto [entry, is_new] = matches_by_key_.try_emplace(bound->expr.key());
    if (is_new) {
      std::vector<at::Tensor> inputs;
      for (const FusedExpr::Load& load : bound->expr.loads) {
        inputs.push_back(
            make_tensor(storages_[bound->inputs[inputs.size()].value], bound->expr.meta_of(load)));
      }
      entry->second = same_bits(evaluate_with_aten(bound->expr, inputs, device_)[0], expected_);
    }
    return entry->second;
  }

 private:
  Op op_;
  c10::Device device_;
  std::vector<c10::Storage> storages_;
  at::Tensor expected_;
  std::unordered_map<std::string, bool> matches_by_key_;
};

/// Whether our kernel for a function such as exp gives ATen's bits in float32. A test in 16 bits
/// would hardly ever show a difference.
bool is_same_function(const FusedExpr::Node& node, c10::Device device) {
  if (node.op < ScalarOp::kExp || is_reduction(node.op)) {
    return true;
  }
  ExprBuilder builder({kSampleElements}, /*exact=*/true);
  std::vector<int> operands(node.operands.size());
  for (ValueId value = 0; int& operand : operands) {
    operand = builder.load({.value = value++}, c10::kFloat, {1});
  }
  builder.add_result(builder.apply(node.op, c10::kFloat, operands),
                     {.meta = contiguous_meta(c10::kFloat, {kSampleElements})}, false);
  try {
    backend_for(device).kernel_for(builder.finish().expr, device)->prepare();
    return true;
  } catch (const KernelError&) {
    return false;
  }
}

std::optional<Rounding> search_roundings(const Op& op, c10::Device device) {
  const KernelScope kernels;
  const auto meter = MemoryMeter::start(device, kUnlimitedBytes);
  std::vector<Rounding> candidates = all_roundings();
  // Only float32 shows whether a product is contracted, and only 16 bits whether steps round.
  for (const bool in_float32 : {true, false}) {
    for (const bool other_loop : {false, true}) {
      RoundingTrial trial(op, device, other_loop, in_float32);
      std::erase_if(candidates, [&](const Rounding& rounding) { return !trial.matches(rounding); });
      meter->look();
    }
  }
  const auto is_same = [&](const FusedExpr::Node& node) { return is_same_function(node, device); };
  if (candidates.empty() ||
      !std::ranges::all_of(lower_op(op, true, candidates[0]).value().expr.nodes, is_same)) {
    return std::nullopt;
  }
  return candidates[0];
}

std::string rounding_key(const Op& op, c10::Device device) {
  std::string key = device.str() + op.name();
  for (const c10::IValue& argument : op.call().arguments) {
    const bool is_number = argument.isTensor() && argument.toTensor().defined() &&
                           argument.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
    key += ' ' + describe_outcome(std::vector{is_number ? argument.toTensor().item() : argument});
  }
  for (const Operand& operand : op.operands) {
    key += c10::toString(operand.ref.meta.dtype);
    key += operand.ref.meta.sizes.empty() ? '0' : '1';
  }
  return key;
}

}  // namespace

std::optional<Rounding> find_rounding(const Op& op, c10::Device device) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::optional<Rounding>> known;
  const std::string key = rounding_key(op, device);
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) {
    return found->second;
  }
  const std::optional<Rounding> rounding = search_roundings(op, device);
  if (known.size() == kMaxCachedRoundings) {
    known.clear();
  }
  return known[key] = rounding;
}

}  // namespace refleet::detail
