#include "deferred/deferral_rules.h"

#include <c10/util/accumulate.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "ir/axes.h"

namespace refleet::detail {
namespace {

constexpr std::int64_t kSmallestDeferredBytes = 64 << 10;
/// A product's widening is its columns over its inner size, and is counted up to these. Attention's
/// scores count for less than a linear layer's result, since tiling them keeps three operands.
constexpr double kMostWidening = 32;
constexpr double kMostWideningOfBatches = 4;
/// While the limit is not known, this tells a model's head from the layers inside it.
constexpr double kLeastWideningOfHead = 6;
/// An op's result is worth deferring if it has this many times the elements of its operands.
constexpr std::int64_t kLeastExpansion = 4;
/// Freeing a chain of ops is recursive, and tiling a long one is slow.
constexpr int kMostDeferredDepth = 256;

}  // namespace

std::optional<MatrixProduct> MatrixProduct::of(const c10::OperatorHandle& op,
                                               std::span<const c10::IValue> arguments) {
  const std::string_view name = op.schema().name();
  const bool adds = name == "aten::addmm" || name == "aten::baddbmm";
  if (!adds && name != "aten::mm" && name != "aten::bmm") {
    return std::nullopt;
  }
  const at::Tensor& left = arguments[adds ? 1 : 0].toTensor();
  const at::Tensor& right = arguments[adds ? 2 : 1].toTensor();
  if (unusual_kind(left) != nullptr || unusual_kind(right) != nullptr || left.dim() < 2 ||
      right.dim() < 2 || left.numel() == 0) {
    return std::nullopt;
  }
  const std::int64_t rows = left.numel() / left.size(-1);
  return MatrixProduct{.rows = rows,
                       .columns = right.size(-1),
                       .inner = left.size(-1),
                       .bytes = rows * right.size(-1) * left.element_size(),
                       .shares_weight = right.dim() == 2 || right.stride(0) == 0};
}

/// Deferring keeps the left operand in memory, and saves several tensors of the result's size. So
/// the more a product widens its rows, the smaller the part of the limit from which that pays.
bool MatrixProduct::needs_tiles(std::int64_t limit, bool limit_grows) const {
  const double widening = std::min(static_cast<double>(columns) / static_cast<double>(inner),
                                   shares_weight ? kMostWidening : kMostWideningOfBatches);
  return bytes >= kSmallestDeferredBytes && rows > 1 &&
         (!limit_grows || widening >= kLeastWideningOfHead) &&
         widening * static_cast<double>(bytes) > static_cast<double>(limit);
}

std::int64_t elements_expanded_to(const c10::OperatorHandle& op, const OpInfo& info,
                                  std::span<const c10::IValue> arguments) {
  if (const auto product = MatrixProduct::of(op, arguments)) {
    return product->columns > product->inner ? product->rows * product->columns : 0;
  }
  if (op.schema().name() == "aten::eye") {
    return arguments[0].toInt() * arguments[arguments[1].isInt() ? 1 : 0].toInt();
  }
  // From the last dimension to the first.
  c10::DimVector broadcast;
  std::int64_t stored = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor, int /*position*/, int /*element*/) {
    if (!tensor.defined() || unusual_kind(tensor) != nullptr) {
      return;
    }
    broadcast.resize(std::max<std::size_t>(broadcast.size(), tensor.dim()), 1);
    std::int64_t own = 1;
    for (std::int64_t at = 0; at < tensor.dim(); ++at) {
      broadcast[at] = std::max(broadcast[at], tensor.size(-1 - at));
      own *= tensor.stride(-1 - at) == 0 ? 1 : tensor.size(-1 - at);
    }
    stored = std::max(stored, info.ignores_data ? 0 : own);
  });
  std::optional<int> size = op.schema().argumentIndexWithName("size");
  size = size ? size : op.schema().argumentIndexWithName("input_sizes");
  const std::int64_t elements = size && arguments[*size].isIntList()
                                    ? c10::multiply_integers(arguments[*size].toIntVector())
                                    : c10::multiply_integers(broadcast);
  return elements >= kLeastExpansion * stored ? elements : 0;
}

std::int64_t large_operand_elements(const DeferredOp& deferred) {
  std::int64_t elements = 0;
  for (const Operand& operand : deferred.op.operands) {
    const auto* value = operand.ref.value == kNone
                            ? nullptr
                            : std::get_if<DeferredValue>(&deferred.sources[operand.ref.value]);
    if (value != nullptr && value->is_large) {
      elements = std::max(elements, operand.ref.meta.numel());
    }
  }
  return elements;
}

bool selects_elements(const Op& op) {
  constexpr auto kSelecting = std::to_array<std::string_view>(
      {"aten::amax", "aten::amin", "aten::max", "aten::min", "aten::topk", "aten::sort",
       "aten::gather", "aten::index", "aten::index_select", "aten::linalg_vector_norm",
       "aten::clone", "aten::_to_copy"});
  return std::ranges::count(kSelecting, op.call().handle.schema().name()) > 0;
}

bool can_wait(const DeferredOp& deferred, bool is_large) {
  const Op& op = deferred.op;
  if (deferred.depth > kMostDeferredDepth) {
    return false;
  }
  if (is_large) {
    return axes_of(op).has_value();
  }
  const auto is_per_row = [&](const Operand& operand) {
    return operand.ref.meta.numel() <= deferred.root->rows;
  };
  const auto is_number = [](const Operand& operand) { return operand.ref.meta.sizes.empty(); };
  const bool is_arithmetic = op.call().handle.hasTag(at::Tag::pointwise) ||
                             op.name() == "aten::_to_copy" || op.name() == "aten::mean" ||
                             op.name() == "aten::sum";
  return (is_arithmetic && std::ranges::all_of(op.operands, is_number)) ||
         (std::ranges::all_of(op.operands, is_per_row) && axes_of(op));
}

}  // namespace refleet::detail
