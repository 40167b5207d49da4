// Encodes a tree of nested plain values and tensors as bytes. Decoding runs no code.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace refleet::detail {

inline constexpr int kMostStateDepth = 64;

/// Appends the tensors to `tensors`, and encodes their indices. Takes None, bools, numbers, text,
/// dense tensors, lists, tuples and dicts with plain keys, or throws std::invalid_argument.
std::string encode_tree(const c10::IValue& tree, std::vector<at::Tensor>& tensors);
/// Throws std::invalid_argument unless the bytes are one whole tree.
c10::IValue decode_tree(std::string_view bytes, std::span<const at::Tensor> tensors);

/// Views float8, float4 and other narrow dtypes as integers, since few kernels take them.
at::Tensor with_common_dtype(const at::Tensor& tensor);
/// The bytes of a contiguous tensor on the host.
std::string_view bytes_of(const at::Tensor& plain);
at::Tensor copy_bytes(std::string_view bytes);

}  // namespace refleet::detail
