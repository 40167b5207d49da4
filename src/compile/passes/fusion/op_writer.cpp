#include "compile/passes/fusion/op_writer.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "compile/passes/fusion/composition.h"
#include "ir/editing.h"

namespace refleet::detail {
namespace {

/// One block of threads takes a row, so a few long ones would leave most of a GPU idle.
constexpr std::int64_t kMostColumnsOfFewRows = 1 << 18;
constexpr std::int64_t kFewRows = 256;
/// float32 must tell them apart.
constexpr std::int64_t kMostColumns = 1 << 24;

c10::DimVector broadcast_strides(const TensorMeta& meta, std::size_t rank) {
  c10::DimVector strides(rank - meta.sizes.size(), 0);
  for (std::size_t axis = 0; axis < meta.sizes.size(); ++axis) {
    strides.push_back(meta.sizes[axis] == 1 ? 0 : meta.strides[axis]);
  }
  return strides;
}

}  // namespace

OpWriter::OpWriter(const Op& op, bool exact, const Rounding& rounding, c10::IntArrayRef sizes)
    : op_(op),
      rounding_(rounding),
      builder_(sizes.empty() ? c10::DimVector{1} : c10::DimVector(sizes), exact) {}

const Operand* OpWriter::operand(int position) const {
  const auto found = std::ranges::find(op_.operands, position, &Operand::argument);
  return found == op_.operands.end() ? nullptr : &*found;
}

std::optional<double> OpWriter::number(int position) const {
  const c10::IValue& item = op_.call().arguments[position];
  const bool is_wrapped = item.isTensor() && item.toTensor().defined() &&
                          item.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  if (!is_wrapped && !item.isDouble() && !item.isInt()) {
    return std::nullopt;
  }
  const c10::Scalar scalar = is_wrapped ? item.toTensor().item() : item.toScalar();
  // A larger integer would be rounded twice on its way through a double.
  if (!scalar.isFloatingPoint() && (scalar.isComplex() || std::abs(scalar.toDouble()) > 0x1p52)) {
    return std::nullopt;
  }
  return scalar.toDouble();
}

void OpWriter::require_rows(std::int64_t dim) {
  const std::int64_t columns = sizes().back();
  const std::int64_t rows = c10::multiply_integers(sizes()) / columns;
  require((dim == -1 || dim + 1 == std::ssize(sizes())) && columns > 1 &&
          columns <= (rows < kFewRows ? kMostColumnsOfFewRows : kMostColumns));
  has_rows_ = true;
}

int OpWriter::load(const Operand& operand, c10::IntArrayRef strides,
                   const ExprBuilder::Ranges& ranges) {
  const auto& [value, meta] = operand.ref;
  require(value != kNone && !meta.negated && (!has_rows_ || strides.back() <= 1));
  return builder_.load({.value = value, .offset = meta.offset}, meta.dtype, strides, ranges);
}

int OpWriter::argument(int position) {
  const Operand* tensor = operand(position);
  if (tensor == nullptr) {
    require(number(position).has_value());
    return scalar(number(position).value_or(0));
  }
  const TensorMeta& meta = tensor->ref.meta;
  require(at::is_expandable_to(meta.sizes, sizes()) &&
          (is_fusable_dtype(meta.dtype) || meta.dtype == c10::kBool));
  return is_valid_ ? load(*tensor, broadcast_strides(meta, sizes().size())) : constant(0);
}

int OpWriter::per_row(int position) {
  const Operand* tensor = operand(position);
  require(tensor != nullptr);
  if (!is_valid_) {
    return constant(0);
  }
  TensorMeta meta = tensor->ref.meta;
  if (meta.sizes.size() + 1 == sizes().size()) {
    meta.sizes.push_back(1);
    meta.strides.push_back(0);
  }
  require(at::is_expandable_to(meta.sizes, sizes()) &&
          (meta.sizes.empty() || meta.sizes.back() == 1) &&
          (is_fusable_dtype(meta.dtype) || meta.dtype == c10::kLong || meta.dtype == c10::kByte));
  return is_valid_ ? load(*tensor, broadcast_strides(meta, sizes().size())) : constant(0);
}

int OpWriter::piece(const Operand& operand, const FusedExpr::Range& range, int elsewhere) {
  const TensorMeta& meta = operand.ref.meta;
  c10::DimVector expected = sizes();
  expected[range.axis] = range.end - range.first;
  require(meta.sizes == expected && is_fusable_dtype(meta.dtype));
  if (!is_valid_) {
    return elsewhere;
  }
  return step(ScalarOp::kSelect, builder_.inside(range),
              load(operand, broadcast_strides(meta, sizes().size()), {range}), elsewhere);
}

int OpWriter::constant(double number) {
  return builder_.constant(static_cast<float>(number));
}

int OpWriter::scalar(double number) {
  const auto single = static_cast<float>(number);
  if (!rounding_.rounds_numbers || dtype() == c10::kFloat) {
    return constant(single);
  }
  return constant(dtype() == c10::kHalf ? static_cast<float>(c10::Half(single))
                                        : static_cast<float>(c10::BFloat16(single)));
}

int OpWriter::multiply_add(int left, int right, int addend) {
  return rounding_.contracts ? step(ScalarOp::kMultiplyAdd, left, right, addend)
                             : step(ScalarOp::kAdd, step(ScalarOp::kMultiply, left, right), addend);
}

int OpWriter::column() {
  return builder_.apply(ScalarOp::kColumn, c10::kFloat, {});
}

std::optional<BoundExpr> OpWriter::finish(int first_result) {
  results_.insert(results_.begin(), first_result);
  for (std::size_t index = 0; index < results_.size(); ++index) {
    const TensorRef& ref = op_.results[index];
    require(ref.value != kNone && (!has_rows_ || is_contiguous(ref.meta)));
    builder_.add_result(builder_.rounded(results_[index], ref.meta.dtype), ref,
                        ref.meta.numel() < c10::multiply_integers(sizes()));
  }
  if (!is_valid_) {
    return std::nullopt;
  }
  // Into the order in which the result lies in memory.
  std::vector<int> order(sizes().size());
  std::iota(order.begin(), order.end(), 0);
  if (const TensorMeta& result = op_.results[0].meta; !has_rows_ && result.sizes == sizes()) {
    std::ranges::stable_sort(order, std::greater(), [&](int axis) { return result.strides[axis]; });
  }
  return simplified(permuted(builder_.finish(), order));
}

}  // namespace refleet::detail
