// Checks fused kernels. The reference evaluates an expression with one ATen op for each node, and
// both then run on small sample tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "backend/fused_expr.h"

namespace refleet::detail {

/// Returns each result flattened. The expression must read no packed mask.
std::vector<at::Tensor> evaluate_with_aten(const FusedExpr& expr,
                                           std::span<const at::Tensor> inputs, c10::Device device);

/// The expression on at most a few thousand elements. It generates the same source as `expr`.
FusedExpr shrunk(const FusedExpr& expr);

/// A new tensor whose numbers depend only on `seed`. They lie near 1, or `with_edge_cases` have
/// both signs and many magnitudes, and include zeros, infinities and NaN.
at::Tensor sample_tensor(c10::Device device, const TensorMeta& meta, int seed,
                         bool with_edge_cases);

/// Whether all elements have the same bits, apart from a NaN's sign and payload.
bool same_bits(const at::Tensor& left, const at::Tensor& right);

}  // namespace refleet::detail
