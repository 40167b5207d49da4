// Nested plain values and tensors as bytes. Reading them runs no code.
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

/// Tensors are appended to `tensors`, and stand in the bytes by their place. Throws
/// std::invalid_argument for anything but None, bools, numbers, text, dense tensors, lists, tuples
/// and dicts with plain keys.
std::string encode_tree(const c10::IValue& tree, std::vector<at::Tensor>& tensors);
/// Throws std::invalid_argument unless the bytes are one whole tree.
c10::IValue decode_tree(std::string_view bytes, std::span<const at::Tensor> tensors);

/// Of a contiguous tensor on the host.
std::string_view bytes_of(const at::Tensor& plain);
at::Tensor copy_bytes(std::string_view bytes);

/// Finds damage. It is part of the format, and no defence against a forger.
std::uint64_t checksum(std::string_view bytes);

}  // namespace refleet::detail
