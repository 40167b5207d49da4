// Encodes a tree of nested plain values and tensors as bytes. Decoding runs no code.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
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

/// The items of a list or a tuple.
c10::ArrayRef<c10::IValue> items_of(const c10::IValue& sequence);
/// A new dict, list or tuple with `map(key or position, child)` for each child. Other values stay.
c10::IValue map_children(
    const c10::IValue& tree,
    const std::function<c10::IValue(const c10::IValue&, const c10::IValue&)>& map);
/// A copy of the tree with `map(tensor)` for each tensor.
c10::IValue map_tensors(const c10::IValue& tree,
                        const std::function<at::Tensor(const at::Tensor&)>& map);

/// Views float8, float4 and other narrow dtypes as integers, since few kernels take them.
at::Tensor with_common_dtype(const at::Tensor& tensor);
/// The bytes of a contiguous tensor on the host.
std::string_view bytes_of(const at::Tensor& plain);
at::Tensor copy_bytes(std::string_view bytes);

}  // namespace refleet::detail
