// A fused expression together with the program's values that it reads and makes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/fused_expr.h"
#include "ir/program.h"

namespace refleet::detail {

struct BoundExpr {
  /// Where a load's first element lies.
  struct Input {
    ValueId value = kNone;
    std::int64_t offset = 0;
    bool operator==(const Input&) const = default;
  };

  /// Nothing unless the op is `refleet::fused`.
  static std::optional<BoundExpr> of_kernel(const Op& op);
  /// With the marks, the origin and the time of `like`.
  [[nodiscard]] Op to_kernel(const Program& program, const Op& like) const;

  [[nodiscard]] bool reads(ValueId value) const;
  /// What it computes depends on where its rows end, so its last axis must stay as it is.
  [[nodiscard]] bool needs_rows() const;

  FusedExpr expr;
  /// By load.
  std::vector<Input> inputs;
  /// By result.
  std::vector<ValueId> outputs;
};

/// Each method returns a node. Equal nodes are made once.
class ExprBuilder {
 public:
  using Ranges = c10::SmallVector<FusedExpr::Range, 2>;

  ExprBuilder(c10::IntArrayRef sizes, bool exact);
  explicit ExprBuilder(BoundExpr start) : formula_(std::move(start)) {}

  [[nodiscard]] const c10::DimVector& sizes() const { return formula_.expr.sizes; }

  int constant(float number);
  int inside(const FusedExpr::Range& range);
  /// `input` is at the ranges' starts. Outside them the value is of no use.
  int load(BoundExpr::Input input, c10::ScalarType dtype, c10::IntArrayRef strides,
           const Ranges& ranges = {});
  int apply(ScalarOp op, c10::ScalarType dtype, c10::ArrayRef<int> operands);
  /// The same op with another dtype if it is in float32, and else a cast.
  int rounded(int node, c10::ScalarType dtype);
  void add_result(int node, const TensorRef& ref, bool is_per_row);

  BoundExpr finish() { return std::move(formula_); }

 private:
  int add(const FusedExpr::Node& node);
  [[nodiscard]] bool is_whole(const FusedExpr::Range& range) const;

  BoundExpr formula_;
};

}  // namespace refleet::detail
