#include "compile/passes/fusion/rounding_probe.h"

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
#include "ir/editing.h"
#include "ir/replay.h"

namespace refleet::detail {
namespace {

/// Odd, so that a vector loop leaves a rest.
constexpr std::int64_t kSampleElements = 1031;
constexpr std::int64_t kSampleRows = 32;
/// CUDA has one kernel for short rows, and another for long ones.
constexpr std::int64_t kLongRows = 4;
constexpr std::int64_t kLongRowElements = 4099;
constexpr std::size_t kMostRemembered = 4096;

/// A small call like the op, and what ATen gives for it. Operand k is value k.
class Sample {
 public:
  /// `is_second` reaches ATen's other loop: for long rows, or else for a stride over 1.
  Sample(Op op, c10::Device device, bool is_second, bool is_widened)
      : op_(std::move(op)), device_(device) {
    const bool has_rows = write_formula(op_, true).value().needs_rows();
    const std::int64_t stride = is_second && !has_rows ? 2 : 1;
    const c10::DimVector sizes = !has_rows   ? c10::DimVector{kSampleElements}
                                 : is_second ? c10::DimVector{kLongRows, kLongRowElements}
                                             : c10::DimVector{kSampleRows, kSampleRows};
    if (has_rows) {
      op_.call().arguments[2] = 1;
      op_.call().arguments[3] = is_widened ? c10::kFloat : op_.results[0].meta.dtype;
    }
    for (Operand& operand : op_.operands) {
      TensorMeta& meta = operand.ref.meta;
      const bool widens = is_widened && c10::isFloatingType(meta.dtype);
      // A tensor with no dimensions counts for less when dtypes are promoted.
      const bool is_scalar =
          meta.sizes.empty() &&
          (!op_.results[0].meta.sizes.empty() ||
           op_.call().handle.schema().arguments()[operand.argument].name() == "value");
      meta =
          contiguous_meta(widens ? c10::kFloat : meta.dtype, is_scalar ? c10::DimVector() : sizes);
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
    const std::optional<BoundExpr> formula = write_formula(op_, true, rounding);
    if (!formula) {
      return false;
    }
    const auto [entry, is_new] = verdicts_.try_emplace(formula->expr.key());
    if (is_new) {
      std::vector<at::Tensor> inputs;
      for (const FusedExpr::Load& load : formula->expr.loads) {
        inputs.push_back(make_tensor(storages_[formula->inputs[inputs.size()].value],
                                     formula->expr.meta_of(load)));
      }
      entry->second = same_bits(evaluate_with_aten(formula->expr, inputs, device_)[0], expected_);
    }
    return entry->second;
  }

 private:
  Op op_;
  c10::Device device_;
  std::vector<c10::Storage> storages_;
  at::Tensor expected_;
  std::unordered_map<std::string, bool> verdicts_;
};

/// Whether our kernel for a function has ATen's bits in float32. A test in 16 bits would hardly
/// ever show a difference.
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

std::optional<Rounding> find_rounding(const Op& op, c10::Device device) {
  const KernelScope kernels;
  const auto meter = MemoryMeter::start(device, kUnlimitedBytes);
  std::vector<Rounding> candidates = Rounding::all();
  // Only float32 shows whether a product is contracted, and only 16 bits whether steps round.
  for (const bool is_widened : {true, false}) {
    for (const bool is_second : {false, true}) {
      Sample sample(op, device, is_second, is_widened);
      std::erase_if(candidates,
                    [&](const Rounding& rounding) { return !sample.matches(rounding); });
      meter->look();
    }
  }
  const auto is_same = [&](const FusedExpr::Node& node) { return is_same_function(node, device); };
  if (candidates.empty() ||
      !std::ranges::all_of(write_formula(op, true, candidates[0]).value().expr.nodes, is_same)) {
    return std::nullopt;
  }
  return candidates[0];
}

std::string key_of(const Op& op, c10::Device device) {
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

std::optional<Rounding> probe_rounding(const Op& op, c10::Device device) {
  static std::mutex mutex;
  static std::unordered_map<std::string, std::optional<Rounding>> known;
  const std::string key = key_of(op, device);
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(key); found != known.end()) {
    return found->second;
  }
  const std::optional<Rounding> rounding = find_rounding(op, device);
  if (known.size() == kMostRemembered) {
    known.clear();
  }
  return known[key] = rounding;
}

}  // namespace refleet::detail
