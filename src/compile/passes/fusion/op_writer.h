// The building blocks of the rules in lowering.cpp. An OpWriter turns an op's arguments into nodes
// of a fused expression, and a rule combines them: `w.step(kMultiply, w.argument(0),
// w.argument(1))`.
#pragma once

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "compile/passes/fusion/lowering.h"
#include "ir/editing.h"

namespace refleet::detail {

inline bool is_fusable_dtype(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

/// Rules need no error handling: a method that cannot do its job still returns a node, and finish()
/// then returns nothing.
class OpWriter {
 public:
  OpWriter(const Op& op, bool exact, const Rounding& rounding, c10::IntArrayRef sizes)
      : op_(op),
        rounding_(rounding),
        builder_(sizes.empty() ? c10::DimVector{1} : c10::DimVector(sizes), exact) {}

  [[nodiscard]] const Op& op() const { return op_; }
  [[nodiscard]] const Rounding& rounding() const { return rounding_; }
  [[nodiscard]] const c10::DimVector& sizes() const { return builder_.sizes(); }
  [[nodiscard]] c10::ScalarType dtype() const { return op_.results[0].meta.dtype; }

  /// The tensor at this position of the arguments, or null if there is a literal.
  [[nodiscard]] const Operand* operand(int position) const {
    const auto found = std::ranges::find(op_.operands, position, &Operand::argument);
    return found == op_.operands.end() ? nullptr : &*found;
  }

  /// The literal at this position, if it is a real number.
  [[nodiscard]] std::optional<double> number(int position) const {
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

  void require(bool condition) { is_valid_ = is_valid_ && condition; }

  /// Requires that `dim` is the last axis, and that a kernel can handle rows of its length.
  void require_rows(std::int64_t dim) {
    const std::int64_t columns = sizes().back();
    const std::int64_t rows = c10::multiply_integers(sizes()) / columns;
    require((dim == -1 || dim + 1 == std::ssize(sizes())) && columns > 1 &&
            columns <= (rows < kFewRows ? kMaxColumnsOfFewRows : kMaxColumns));
    has_rows_ = true;
  }

  /// Reads an argument that is a number, or a tensor that broadcasts to sizes().
  int argument(int position) {
    const Operand* tensor = operand(position);
    if (tensor == nullptr) {
      require(number(position).has_value());
      return scalar(number(position).value_or(0));
    }
    const TensorMeta& meta = tensor->ref.meta;
    require(at::is_expandable_to(meta.sizes, sizes()) &&
            (is_fusable_dtype(meta.dtype) || meta.dtype == c10::kBool));
    return is_valid_ ? load(tensor->ref) : constant(0);
  }

  /// Reads a tensor that has one element, or one for each row.
  int per_row(int position) {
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
    return is_valid_ ? load({.value = tensor->ref.value, .meta = meta}) : constant(0);
  }

  /// Reads a tensor that fills `range`, and gives the node `elsewhere` outside that range.
  int piece(const Operand& operand, const FusedExpr::Range& range, int elsewhere) {
    c10::DimVector expected = sizes();
    expected[range.axis] = range.end - range.first;
    require(operand.ref.meta.sizes == expected && is_fusable_dtype(operand.ref.meta.dtype));
    if (!is_valid_) {
      return elsewhere;
    }
    return step(ScalarOp::kSelect, builder_.inside(range), load(operand.ref, {range}), elsewhere);
  }

  int constant(double number) { return builder_.constant(static_cast<float>(number)); }
  int column() { return builder_.apply(ScalarOp::kColumn, c10::kFloat, {}); }

  /// A constant that comes from the op's arguments, and so rounds as rounding() says.
  int scalar(double number) {
    const auto single = static_cast<float>(number);
    if (!rounding_.rounds_numbers || dtype() == c10::kFloat) {
      return constant(single);
    }
    return constant(dtype() == c10::kHalf ? static_cast<float>(c10::Half(single))
                                          : static_cast<float>(c10::BFloat16(single)));
  }

  /// One scalar op, whose result rounds as rounding() says.
  template <typename... Nodes>
  int step(ScalarOp op, Nodes... operands) {
    return builder_.apply(op, rounding_.rounds_steps ? dtype() : c10::kFloat, {operands...});
  }

  int multiply_add(int left, int right, int addend) {
    return rounding_.contracts
               ? step(ScalarOp::kMultiplyAdd, left, right, addend)
               : step(ScalarOp::kAdd, step(ScalarOp::kMultiply, left, right), addend);
  }

  /// Sets the nodes of the op's results after the first.
  void further_results(std::vector<int> nodes) { results_ = std::move(nodes); }

  std::optional<BoundExpr> finish(int first_result) {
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
    // Kernels write their results in the order of the axes, so sort those by the result's strides.
    std::vector<int> order(sizes().size());
    std::iota(order.begin(), order.end(), 0);
    if (const TensorMeta& result = op_.results[0].meta; !has_rows_ && result.sizes == sizes()) {
      std::ranges::stable_sort(order, std::greater(),
                               [&](int axis) { return result.strides[axis]; });
    }
    return simplified(permuted(builder_.finish(), order));
  }

 private:
  /// One block of threads takes a whole row, so a few long rows would leave most of a GPU idle.
  static constexpr std::int64_t kMaxColumnsOfFewRows = 1 << 18;
  static constexpr std::int64_t kFewRows = 256;
  /// Column numbers are float32, which counts exactly only this far.
  static constexpr std::int64_t kMaxColumns = 1 << 24;

  /// Loads a tensor, broadcast to sizes().
  int load(const TensorRef& ref, const ExprBuilder::Ranges& ranges = {}) {
    const auto& [value, meta] = ref;
    c10::DimVector strides(sizes().size() - meta.sizes.size(), 0);
    for (std::size_t axis = 0; axis < meta.sizes.size(); ++axis) {
      strides.push_back(meta.sizes[axis] == 1 ? 0 : meta.strides[axis]);
    }
    require(value != kNone && !meta.negated && (!has_rows_ || strides.back() <= 1));
    return builder_.load({.value = value, .offset = meta.offset}, meta.dtype, strides, ranges);
  }

  const Op& op_;
  Rounding rounding_;
  ExprBuilder builder_;
  std::vector<int> results_;
  bool is_valid_ = true;
  bool has_rows_ = false;
};

}  // namespace refleet::detail
