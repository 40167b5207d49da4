// Walks any nesting of tensors and plain values. Not a public interface.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <optional>
#include <ranges>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace refleet::detail {

template <typename T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <typename T>
concept OptionalLike = std::same_as<T, std::optional<typename T::value_type>>;

/// What torch's data loaders give.
template <typename T>
concept ExampleLike = requires(T example) {
  typename T::DataType;
  example.data;
  example.target;
};

/// Calls `on_tensor` with each defined tensor, and appends everything else to `key`.
template <typename T, typename OnTensor>
void walk_tree(T& node, std::string& key, const OnTensor& on_tensor) {
  using Plain = std::remove_cv_t<T>;
  if constexpr (std::same_as<Plain, at::Tensor>) {
    key += node.defined() ? 'T' : 'U';
    if (node.defined()) {
      on_tensor(node);
    }
  } else if constexpr (std::convertible_to<T&, std::string_view>) {
    const std::string_view text = node;
    key += std::to_string(text.size()) + ':';
    key += text;
  } else if constexpr (std::is_enum_v<Plain>) {
    key += std::to_string(static_cast<std::underlying_type_t<Plain>>(node)) + ',';
  } else if constexpr (std::is_arithmetic_v<Plain> || std::same_as<Plain, c10::Device>) {
    std::ostringstream text;
    text << std::hexfloat << node << ',';
    key += text.str();
  } else if constexpr (std::same_as<Plain, std::nullopt_t>) {
    key += 'N';
  } else if constexpr (OptionalLike<Plain>) {
    key += node ? 'S' : 'N';
    if (node) {
      walk_tree(*node, key, on_tensor);
    }
  } else if constexpr (std::ranges::range<Plain>) {
    key += '[';
    for (auto&& item : node) {
      if constexpr (std::same_as<std::ranges::range_value_t<Plain>, bool>) {
        key += item ? '1' : '0';
      } else {
        walk_tree(item, key, on_tensor);
      }
    }
    key += ']';
  } else if constexpr (TupleLike<Plain>) {
    std::apply([&](auto&... items) { (walk_tree(items, key, on_tensor), ...); }, node);
  } else if constexpr (ExampleLike<Plain>) {
    walk_tree(node.data, key, on_tensor);
    walk_tree(node.target, key, on_tensor);
  } else {
    static_assert(sizeof(T) == 0,
                  "a compiled step takes and returns tensors, numbers, enums and strings, and "
                  "tuples, optionals and containers of those");
  }
}

}  // namespace refleet::detail
