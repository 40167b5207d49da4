// A fused expression computed with one ATen op for each node, and the means to compare with that.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "backend/fused_expr.h"

namespace refleet::detail {

/// Each result is flat. The expression reads no packed mask.
std::vector<at::Tensor> evaluate_with_aten(const FusedExpr& expr,
                                           std::span<const at::Tensor> inputs, c10::Device device);

/// The same ops on at most some thousand elements. It has the same source as `expr`.
FusedExpr shrunk(const FusedExpr& expr);

/// Fills a new storage with numbers that depend only on `seed`. `is_hard` mixes in both signs, a
/// wide range of sizes, zeros, infinities and NaN; else they lie near 1.
at::Tensor sample_tensor(c10::Device device, const TensorMeta& meta, int seed, bool is_hard);

/// But for a NaN's sign and payload.
bool same_bits(const at::Tensor& left, const at::Tensor& right);

}  // namespace refleet::detail
