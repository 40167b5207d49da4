// The terms in which op_formulas.cpp writes one op.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "compile/passes/fusion/formula.h"
#include "compile/passes/fusion/op_formulas.h"

namespace refleet::detail {

/// A method that meets something it cannot write still returns a node, and finish() then returns
/// nothing. Steps round as `rounding` says, and results to their dtype.
class OpWriter {
 public:
  OpWriter(const Op& op, bool exact, const Rounding& rounding, c10::IntArrayRef sizes);

  [[nodiscard]] const Op& op() const { return op_; }
  [[nodiscard]] const Rounding& rounding() const { return rounding_; }
  [[nodiscard]] const c10::DimVector& sizes() const { return builder_.sizes(); }
  [[nodiscard]] c10::ScalarType dtype() const { return op_.results[0].meta.dtype; }
  /// Null for a literal.
  [[nodiscard]] const Operand* operand(int position) const;
  /// A real number among the literals.
  [[nodiscard]] std::optional<double> number(int position) const;

  void require(bool condition) { is_valid_ = is_valid_ && condition; }
  /// `dim` is the last axis, and its rows suit a kernel.
  void require_rows(std::int64_t dim);

  /// A number, or a tensor that is broadcast.
  int argument(int position);
  /// A tensor with one element, or one for each row.
  int per_row(int position);
  /// A tensor that fills one range, and `elsewhere` outside it.
  int piece(const Operand& operand, const FusedExpr::Range& range, int elsewhere);
  int constant(double number);
  /// As the kernel takes a number from its arguments.
  int scalar(double number);

  template <typename... Nodes>
  int step(ScalarOp op, Nodes... operands) {
    return builder_.apply(op, rounding_.rounds_steps ? dtype() : c10::kFloat, {operands...});
  }
  int multiply_add(int left, int right, int addend);
  int column();

  /// The nodes of the results after the first.
  void further_results(std::vector<int> nodes) { results_ = std::move(nodes); }
  std::optional<BoundExpr> finish(int first_result);

 private:
  int load(const Operand& operand, c10::IntArrayRef strides,
           const ExprBuilder::Ranges& ranges = {});

  const Op& op_;
  Rounding rounding_;
  ExprBuilder builder_;
  std::vector<int> results_;
  bool is_valid_ = true;
  bool has_rows_ = false;
};

/// The dtypes in which formulas compute.
inline bool is_fusable_dtype(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

}  // namespace refleet::detail
