// A FusedExpr says what a kernel computes, but not on which tensors. A BoundExpr adds that: the
// program's value behind each load and each result. Fusion works on these.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/fused_expr.h"
#include "ir/program.h"

namespace refleet::detail {

struct BoundExpr {
  /// The value that a load reads, and the offset of its first element.
  struct Input {
    ValueId value = kNone;
    std::int64_t offset = 0;
    bool operator==(const Input&) const = default;
  };

  /// The expression of a `refleet::fused` op, or nothing for any other op.
  static std::optional<BoundExpr> of_kernel(const Op& op);
  /// The `refleet::fused` op that runs this expression. It inherits the source and time of `like`.
  [[nodiscard]] Op to_kernel(const Program& program, const Op& like) const;

  [[nodiscard]] bool reads(ValueId value) const;
  /// Whether the results depend on where rows end, so that the last axis must stay as it is.
  [[nodiscard]] bool needs_rows() const;

  FusedExpr expr;
  std::vector<Input> inputs;     ///< One for each of `expr.loads`.
  std::vector<ValueId> outputs;  ///< One for each of `expr.results`.
};

/// Builds a BoundExpr node by node. Methods return the node's index, and reuse an equal node.
class ExprBuilder {
 public:
  using Ranges = c10::SmallVector<FusedExpr::Range, 2>;

  ExprBuilder(c10::IntArrayRef sizes, bool exact)
      : bound_{.expr = {.sizes = c10::DimVector(sizes), .exact = exact}} {}
  explicit ExprBuilder(BoundExpr start) : bound_(std::move(start)) {}

  [[nodiscard]] const c10::DimVector& sizes() const { return bound_.expr.sizes; }

  int constant(float number);
  int inside(const FusedExpr::Range& range);
  /// `input` addresses the element where the ranges start. Outside them the node is undefined.
  int load(BoundExpr::Input input, c10::ScalarType dtype, c10::IntArrayRef strides,
           const Ranges& ranges = {});
  int apply(ScalarOp op, c10::ScalarType dtype, c10::ArrayRef<int> operands);
  /// `node` rounded to `dtype`: by giving a float32 op that dtype, or else by a cast.
  int rounded(int node, c10::ScalarType dtype);
  void add_result(int node, const TensorRef& ref, bool is_per_row);

  BoundExpr finish() { return std::move(bound_); }

 private:
  int add_node(const FusedExpr::Node& node);
  [[nodiscard]] bool is_whole(const FusedExpr::Range& range) const {
    return range.first == 0 && range.end == sizes()[range.axis];
  }

  BoundExpr bound_;
};

// The functions below are defined in inlining.cpp.

/// The same expression with its axes reordered. `order` lists them from the outermost in.
BoundExpr permuted(const BoundExpr& bound, std::span<const int> order);

/// The same expression with adjacent axes joined where possible, and without unused nodes.
BoundExpr simplified(const BoundExpr& bound);

/// `reader`, computing the results of `producer` wherever it used to load them. Returns nothing if
/// their axes cannot be mapped, or if the kernel would be too large.
std::optional<BoundExpr> inlined(BoundExpr reader, const BoundExpr& producer);

/// Like inlined(), but the kernel also stores those results of `earlier` that are in `stored`.
std::optional<BoundExpr> merged(BoundExpr later, const BoundExpr& earlier,
                                std::span<const ValueId> stored);

}  // namespace refleet::detail
